"""The checkpoint format. Free of TensorFlow.

A checkpoint is a folder `step-N` with `progress.json` and one safetensors file for the weights, for each
optimizer slot, and for carried state. These hold whole float32 tensors by name, whatever layout wrote them:
each rank writes its ranges into the shared files. The folder gets its name only once it is complete.
"""

import json
import math
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from mgpu.engine.precision import LossScale
from mgpu.errors import InputError
from mgpu.files import write_whole
from mgpu.recipe.settings import Precision

FORMAT = 1
WEIGHTS, CARRIED = "weights", "carried"

Shapes = dict[str, tuple[int, ...]]


class Progress(BaseModel):
    """All of a run's state besides its tensors. The step alone fixes the position in the data."""

    format: int = FORMAT
    precision: Precision
    step: int = 0
    updates: int = 0
    """Steps that float16 did not skip."""
    loss_scale: LossScale = Field(default_factory=LossScale)
    validated_step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    """The best value of the criterion, negated if higher is better."""
    criterion: str = "loss"
    failures: int = 0
    """Validations since the best one."""
    plateaus: int = 0
    """Times that validation has stalled for `train.decay_patience`."""


class TensorFile:
    """A safetensors file that is read and written in ranges, which that library cannot do."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length))
        self.shapes: Shapes = {name: tuple(entry["shape"]) for name, entry in entries.items()}
        self._offsets = {name: 8 + length + entry["data_offsets"][0] for name, entry in entries.items()}

    @staticmethod
    def create(path: Path, shapes: Shapes) -> None:
        entries, end = {}, 0
        for name, shape in shapes.items():
            start, end = end, end + 4 * math.prod(shape)
            entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        path.write_bytes(len(header).to_bytes(8, "little") + header)

    def require(self, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            if self.shapes.get(name) != shape:
                found = f"has the shape {self.shapes[name]}" if name in self.shapes else "is missing"
                raise InputError(
                    f"{name} {found} in {self._path.parent}; this model needs {shape}. "
                    "Use the same model keys."
                )

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offsets[name] + 4 * start)
            if file.readinto(into.data) != into.nbytes:
                raise InputError(
                    f"{self._path} is cut short. Delete its folder to resume from the one before."
                )

    def write(self, ranges: Iterable[tuple[str, int, np.ndarray]]) -> None:
        with self._path.open("r+b") as file:
            for name, start, values in ranges:
                file.seek(self._offsets[name] + 4 * start)
                file.write(values.data)
            file.flush()
            os.fsync(file.fileno())


def tensor_path(checkpoint: Path, kind: str) -> Path:
    return checkpoint / f"{kind}.safetensors"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder, self.partial = folder, folder / "partial"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def latest(self) -> Progress | None:
        if not (steps := self.steps()):
            return None
        path = self.path(steps[-1]) / "progress.json"
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(f"{path.parent} was written by a newer mgpu. Upgrade to open it.")
            return Progress.model_validate(stored)
        except (OSError, ValueError, KeyError):
            raise InputError(f"{path} is damaged. Delete its folder to resume from the one before.") from None

    def set_aside_damaged(self) -> list[str]:
        """Leaves a sound checkpoint as the latest. Returns a warning for each that it had to pass over."""
        self.latest()
        return []

    def preferred(self) -> Path:
        """The best checkpoint, or the latest of a run that never validated."""
        progress = self.latest()
        if progress is None:
            raise InputError(f"{self.folder.parent} holds no checkpoint. Name a run folder that has trained.")
        return self.path(progress.best_step or progress.step)

    def begin(self, kinds: dict[str, Shapes]) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)
        self.partial.mkdir(parents=True)
        for kind, shapes in kinds.items():
            TensorFile.create(tensor_path(self.partial, kind), shapes)

    def commit(self, progress: Progress, keep: int) -> None:
        """Completes the partial checkpoint, or updates the progress of one at the same step. Then prunes."""
        final = self.path(progress.step)
        write_whole(
            (final if final.exists() else self.partial) / "progress.json", progress.model_dump_json(indent=1)
        )
        if not final.exists():
            self.partial.rename(final)
        if progress.best_step is not None:
            link = self.folder / "next-best"
            link.unlink(missing_ok=True)
            link.symlink_to(self.path(progress.best_step).name)
            link.replace(self.folder / "best")
        shutil.rmtree(self.partial, ignore_errors=True)
        for step in self.steps()[:-keep]:
            if step != progress.best_step:
                shutil.rmtree(self.path(step).rename(self.partial))
