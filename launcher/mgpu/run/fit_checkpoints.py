"""The checkpoints of a Keras script: one file for each of its calls of `fit`. Free of TensorFlow.

`fit-N.npz` is an archive of NumPy's, whose entries carry checksums. `position` holds JSON, and the entries
`0`, `1` and so on hold the bytes of arrays: first the variables, and then those of the callbacks.
"""

import os
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from mgpu.errors import InputError
from mgpu.files import sync
from mgpu.units import GIB

FORMAT = 1

_FILES, _BYTES = 10, 2 * GIB
"""A further call of `fit` gets no checkpoint once there are so many, and they hold so many bytes."""
_FINISHED = "finished"


class Position(BaseModel):
    """Where a call of `fit` stands, and all of its state besides the arrays."""

    format: int = FORMAT
    step: int
    """As metrics.jsonl counts."""
    epoch: int
    epoch_has_ended: bool
    """Otherwise a step has just been taken, and the callbacks have not heard of its end."""
    calls: dict[int, int]
    """For each epoch so far: how often Keras has called its training function."""
    steps_an_epoch: int | None
    stop_training: bool
    variables: list[tuple[str, list[int]]]
    """The type and shape of each."""
    logs: dict[str, Any]
    callbacks: list[tuple[str, dict[str, Any]]]
    """The class of each, and the attributes that have changed during the call."""


class FitCheckpoints:
    """The folder `fits` of a script's run."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "fits"
        self.latest_step = 0
        """That of the last checkpoint that this launch has written."""

    def path(self, number: int) -> Path:
        return self.folder / f"fit-{number}.npz"

    def files(self) -> list[Path]:
        return list(self.folder.glob("fit-*.npz"))

    def start_afresh(self) -> Path | None:
        """Returns where the checkpoints of an unfinished launch have gone. Others are removed."""
        aside = self.folder.with_name("unfinished-fits")
        if self.files() and not (self.folder / _FINISHED).exists():
            shutil.rmtree(aside, ignore_errors=True)
            return self.folder.rename(aside)
        for path in [*self.files(), self.folder / _FINISHED]:
            path.unlink(missing_ok=True)
        return None

    def note_finished(self) -> None:
        if self.folder.is_dir():
            (self.folder / _FINISHED).touch()

    def has_room_for(self, number: int) -> bool:
        files = self.files()
        few = len(files) < _FILES or sum(path.stat().st_size for path in files) < _BYTES
        return few or self.path(number) in files

    def write(self, number: int, position: Position, arrays: Sequence[np.ndarray]) -> None:
        """Replaces the call's earlier checkpoint, once this one is whole."""
        self.folder.mkdir(exist_ok=True)
        (self.folder / _FINISHED).unlink(missing_ok=True)
        entries: dict[str, Any] = {str(i): np.ravel(x).view(np.uint8) for i, x in enumerate(arrays)}
        entries["position"] = np.frombuffer(position.model_dump_json().encode(), np.uint8)
        partial = self.folder / "partial"
        try:
            partial.unlink(missing_ok=True)
            with partial.open("xb") as file:
                np.savez(file, **entries)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path(number))
        finally:
            partial.unlink(missing_ok=True)
        sync(self.folder)
        self.latest_step = position.step

    def read(self, number: int) -> tuple[Position, list[np.ndarray]] | None:
        """The arrays come as bytes."""
        if not (path := self.path(number)).exists():
            return None
        try:
            with np.load(path) as archive:
                position = Position.model_validate_json(archive["position"].tobytes())
                if position.format > FORMAT:
                    raise InputError(f"{path} was written by a newer mgpu. Upgrade to open it.")
                return position, [archive[str(index)] for index in range(len(archive) - 1)]
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
            raise InputError(
                f"{path} is damaged. Restore it, or remove it to train that part again."
            ) from None
