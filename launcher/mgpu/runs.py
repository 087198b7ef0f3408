"""The run folder: claiming it, and deciding whether a recipe may resume in it."""

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mgpu.checkpoints import FORMAT, Checkpoints, Progress
from mgpu.data.prepared import Prepared
from mgpu.errors import InputError
from mgpu.files import write_whole
from mgpu.recipe.load import Recipe, parse_yaml, to_yaml

_MARKER = "run.json"
_FILES = ("train", "valid", "dictionaries")
"""Data keys that are compared by their files' contents, so that files may move."""
_FIXED = ("batch_size", "seed", "optimizer")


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
        # Read as plain data: checking it as a recipe would import the module that it names.
        stored = parse_yaml((self.path / "recipe.yaml").read_bytes(), self.path / "recipe.yaml")
        new = recipe.sections()
        keys = [("model", key) for key in new["model"]] + [("train", key) for key in _FIXED]
        keys += [("data", key) for key in new["data"] if key not in _FILES]
        changes = [
            f"{section}.{key} ({stored[section][key]} to {new[section][key]})"
            for section, key in keys
            if stored[section].get(key, new[section][key]) != new[section][key]
        ]
        if not changes and json.loads((self.path / _MARKER).read_bytes())["data"] != data.digest:
            changes = [
                "the contents of " + " or ".join(f"data.{key}" for key in _FILES if key in new["data"])
            ]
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
            yield

    def record(self, recipe: Recipe, data: Prepared) -> None:
        for name in ("logs", "data"):
            (self.path / name).mkdir(exist_ok=True)
        if not self.checkpoints.steps():
            for path in data.folder.glob("*.json"):
                shutil.copyfile(path, self.path / "data" / path.name)
        write_whole(self.path / _MARKER, json.dumps({"format": FORMAT, "data": data.digest}))
        write_whole(self.path / "recipe.yaml", to_yaml(recipe.sections()))
