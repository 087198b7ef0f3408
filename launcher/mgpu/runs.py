"""The run folder: opening it, claiming it, and deciding whether a recipe may resume in it."""

import fcntl
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from mgpu.checkpoints import FORMAT, WEIGHTS, Checkpoints, Progress, verify
from mgpu.data.prepared import Prepared, copy_learnt
from mgpu.errors import InputError
from mgpu.files import read_small, write_whole, writing
from mgpu.recipe.load import BUNDLED, SECTIONS, Recipe, Sections, check, find, to_yaml
from mgpu.recipe.settings import STORED
from mgpu.recipe.syntax import parse_yaml, read_settings

_MARKER = "run.json"
_FIXED = ("batch_size", "seed", "optimizer")
_LOCK_SECONDS = 4
"""The ranks of a launcher that was just killed hold the lock for a moment longer."""


def _sections(run: Path) -> Sections:
    """As plain data: checking it as a recipe would import the module that it names."""
    path = run / "recipe.yaml"
    try:
        stored = parse_yaml(read_small(path), path)
        return {name: dict(stored[name]) for name in SECTIONS}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is missing, or is not the recipe that mgpu wrote there.") from None


def _marker(run: Path) -> dict[str, object] | None:
    """None if the folder is not a run. Other tools write a run.json too."""
    try:
        if text := read_small(run / _MARKER):
            stored = json.loads(text)
            return stored if isinstance(stored, dict) and {"format", "data"} <= set(stored) else None
    except (ValueError, TypeError, RecursionError):
        return None
    return {} if (run / ".lock").exists() or len([*run.iterdir()]) == 1 else None


def _code(sections: Sections) -> dict[str, str]:
    """The keys that would run code, and what they name."""
    keys = ("model.name", "model.import_from", "train.valid_script")
    named = {key: str(sections[key.partition(".")[0]].get(key.partition(".")[2]) or "") for key in keys}
    return {
        key: code for key, code in named.items() if code and not (key == "model.name" and code in BUNDLED)
    }


def require_asked(path: Path, overrides: Sequence[str]) -> None:
    """A run's own recipe, launched or extended, runs only the code that the user names again."""
    named, seen = {override.partition("=")[0].strip() for override in overrides}, set()
    while path.resolve() not in seen and isinstance(content := parse_yaml(read_settings(path), path), dict):
        seen.add(path.resolve())
        sections = {name: part if isinstance(part := content.get(name), dict) else {} for name in SECTIONS}
        if not (path.parent / _MARKER).exists():
            named |= {f"{name}.{key}" for name, part in sections.items() for key in part}
        elif unasked := {key: code for key, code in _code(sections).items() if key not in named}:
            raise InputError(
                f"{path} belongs to a run, and would run code from {' and '.join(unasked.values())}. "
                f"If you trust that, give {' and '.join(unasked)} again with --set."
            )
        path = find(str(base), path.parent) if (base := content.get("extends")) else path


@dataclass(frozen=True)
class Saved:
    """A trained model, which needs nothing outside its run folder."""

    recipe: Recipe
    run: Path
    checkpoint: Path

    @classmethod
    def open(cls, path: Path, trust: bool) -> Self:
        """`path` is a checkpoint's folder, or a run, which stands for its best or latest checkpoint."""
        chosen = (path / "progress.json").exists()
        run = path.resolve().parents[1] if chosen else path
        if not (run / _MARKER).exists():
            raise InputError(f"{path} is not an mgpu run. Name the folder that `mgpu launch` wrote.")
        sections = _sections(run)
        if "model.name" in (named := _code(sections)) and not trust:
            code = " from ".join(text for key, text in named.items() if key.startswith("model."))
            raise InputError(
                f"This run needs the Python code {code}. To import it, put --trust before {path}."
            )
        if chosen:
            verify(path, WEIGHTS)
        checkpoint = path.resolve() if chosen else Checkpoints(run / "checkpoints").preferred()
        return cls(check(sections, STORED), run, checkpoint)

    @property
    def learnt(self) -> Path:
        return self.run / "data"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        used = self.path.is_file() or (self.path.is_dir() and any(self.path.iterdir()))
        if used and _marker(self.path) is None:
            raise InputError(f"{self.path} holds files that are not an mgpu run. Choose another --out.")
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise InputError(f"Cannot write to {nearest}. Choose another --out.")
        # These are written in place, so a link would carry the writing to whatever it points at.
        own = [self.path / name for name in (".lock", _MARKER, "logs", "data", "tensorboard")]
        for path in [*own, *self.path.glob("logs/*"), *self.path.glob("data/*")]:
            if path.is_symlink() or (path.exists() and not (path.is_file() or path.is_dir())):
                raise InputError(
                    f"{path} is a link or a special file, which mgpu did not put there. Remove it."
                )

    def resumed(self, recipe: Recipe, data: Prepared) -> tuple[Recipe, Progress | None]:
        """The recipe with the run's precision in place of `auto`, and the progress to resume from."""
        progress = self.checkpoints.latest()
        if progress is None:
            if recipe.train.init_from:
                Checkpoints(recipe.train.init_from / "checkpoints").preferred()
            return recipe, None
        stored, new = _sections(self.path), recipe.sections()
        keys = [("model", key) for key in new["model"] if key != "import_from"] + [
            ("train", key) for key in _FIXED
        ]
        keys += [("data", key) for key in new["data"] if key not in recipe.data.files + recipe.data.scoring]
        changes = [
            f"{section}.{key} ({stored[section][key]} to {new[section][key]})"
            for section, key in keys
            if stored[section].get(key, new[section][key]) != new[section][key]
        ]
        if not changes and (_marker(self.path) or {}).get("data") != data.digest:
            changes = ["the contents of " + " or ".join(f"data.{key}" for key in recipe.data.files)]
        if changes:
            raise InputError(
                f"The run in {self.path} cannot resume with a change to {', '.join(changes)}. "
                "Undo that, or start a new run with --out."
            )
        if recipe.train.precision == "auto":
            recipe = replace(recipe, train=recipe.train.model_copy(update={"precision": progress.precision}))
        return recipe, progress

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other launches out. The kernel drops the lock however this process ends."""
        with writing(self.path, InputError):
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _MARKER).touch()
            lock = (self.path / ".lock").open("a")
        with lock:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _locked(lock.fileno()):
                if time.monotonic() > deadline:
                    raise InputError(
                        f"Another launch is using {self.path}. Stop it, or choose another --out."
                    )
                time.sleep(0.1)
            os.set_inheritable(lock.fileno(), True)
            yield

    def record(self, recipe: Recipe, data: Prepared) -> None:
        with writing(self.path, InputError):
            (self.path / "logs").mkdir(exist_ok=True)
            if not self.checkpoints.steps():
                copy_learnt(data.folder, self.path / "data")
            write_whole(self.path / _MARKER, json.dumps({"format": FORMAT, "data": data.digest}))
            write_whole(self.path / "recipe.yaml", to_yaml(recipe.sections()))


def _locked(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
