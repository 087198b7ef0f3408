"""The run folder: opening it, claiming it, and deciding whether a recipe may resume in it."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from mgpu.checkpoints import FORMAT, Checkpoints, Progress
from mgpu.data.prepared import Prepared, copy_learnt
from mgpu.errors import InputError
from mgpu.files import write_whole
from mgpu.recipe.load import BUNDLED, Recipe, Sections, check, parse_yaml, to_yaml
from mgpu.recipe.settings import STORED

_MARKER = "run.json"
_FIXED = ("batch_size", "seed", "optimizer")


def _sections(run: Path) -> Sections:
    """As plain data: checking it as a recipe would import the module that it names."""
    return parse_yaml((run / "recipe.yaml").read_bytes(), run / "recipe.yaml")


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
        preferred, sections = Checkpoints(run / "checkpoints").preferred(), _sections(run)
        if (name := sections["model"]["name"]) not in BUNDLED and not trust:
            raise InputError(
                f"This run needs the Python code {name}. To import it, put --trust before {path}."
            )
        return cls(check(sections, STORED), run, path.resolve() if chosen else preferred)

    @property
    def learnt(self) -> Path:
        return self.run / "data"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        used = self.path.is_file() or (self.path.is_dir() and any(self.path.iterdir()))
        if used and not (self.path / _MARKER).exists():
            raise InputError(f"{self.path} holds files that are not an mgpu run. Choose another --out.")

    def resumed(self, recipe: Recipe, data: Prepared) -> tuple[Recipe, Progress | None]:
        """The recipe with the run's precision in place of `auto`, and the progress to resume from."""
        progress = self.checkpoints.latest()
        if progress is None:
            if recipe.train.init_from:
                Checkpoints(recipe.train.init_from / "checkpoints").preferred()
            return recipe, None
        stored, new = _sections(self.path), recipe.sections()
        keys = [("model", key) for key in new["model"]] + [("train", key) for key in _FIXED]
        keys += [("data", key) for key in new["data"] if key not in recipe.data.files]
        changes = [
            f"{section}.{key} ({stored[section][key]} to {new[section][key]})"
            for section, key in keys
            if stored[section].get(key, new[section][key]) != new[section][key]
        ]
        if not changes and json.loads((self.path / _MARKER).read_bytes())["data"] != data.digest:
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
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / _MARKER).touch()
        with (self.path / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another launch is using {self.path}. Stop it, or choose another --out."
                ) from None
            os.set_inheritable(lock.fileno(), True)
            yield

    def record(self, recipe: Recipe, data: Prepared) -> None:
        (self.path / "logs").mkdir(exist_ok=True)
        if not self.checkpoints.steps():
            copy_learnt(data.folder, self.path / "data")
        write_whole(self.path / _MARKER, json.dumps({"format": FORMAT, "data": data.digest}))
        write_whole(self.path / "recipe.yaml", to_yaml(recipe.sections()))
