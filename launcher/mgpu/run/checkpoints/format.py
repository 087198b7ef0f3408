"""The checkpoint format. Free of TensorFlow.

A checkpoint is a folder `step-N` with `progress.json` and one safetensors file for the weights, for each
optimizer slot, and for carried state. These hold whole float32 tensors by name, whatever layout wrote them:
each rank writes its ranges into the shared files. The folder gets its name only once it is complete.
Format 2 adds `checksums.json`, for those ranges, and a checksum inside `progress.json`.
"""

import contextlib
import json
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter

from mgpu.errors import InputError
from mgpu.files import read_small, write_whole
from mgpu.recipe.settings import Precision
from mgpu.run.loss_scale import LossScale
from mgpu.run.tensor_files import Damaged, Sum, TensorFile

FORMAT = 2
WEIGHTS, CARRIED = "weights", "carried"

Sums = dict[str, list[Sum]]
"""The checksums of each kind of file."""

_PROGRESS, _SUMS = "progress.json", "checksums.json"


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
    scale: str | None = None
    """Identifies the data and the scorer that `best_loss` comes from."""
    former_bests: list[int] = []
    """The best steps on earlier scales. Their checkpoints are never pruned."""
    failures: int = 0
    """Validations since the best one."""
    plateaus: int = 0
    """Times that validation has stalled for `train.decay_patience`."""

    def rescale(self, criterion: str, scale: str, assumed: str) -> bool:
        """Returns whether the scores so far are on another scale, and so are forgotten.

        `assumed` stands in for the scale of a checkpoint that names none.
        """
        changed = (self.criterion, self.scale or assumed) != (criterion, scale)
        self.criterion, self.scale = criterion, scale
        if changed:
            self.best_loss, self.failures = None, 0
            if self.best_step is not None and self.best_step not in self.former_bests:
                self.former_bests.append(self.best_step)
        return changed


def tensor_path(checkpoint: Path, kind: str) -> Path:
    return checkpoint / f"{kind}.safetensors"


def _checksum(facts: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(facts, sort_keys=True).encode())


def read_progress(checkpoint: Path) -> Progress:
    path = checkpoint / _PROGRESS
    try:
        stored = dict(json.loads(read_small(path)))
        if stored["format"] > FORMAT:
            raise InputError(f"{checkpoint} was written by a newer mgpu. Upgrade to open it.")
        if (stored["format"] > 1 or "checksum" in stored) and stored.pop("checksum") != _checksum(stored):
            raise Damaged(path, "does not match its checksum")
        return Progress.model_validate(stored)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(path, "is missing or unreadable") from None


def write_progress(checkpoint: Path, progress: Progress, version: int) -> None:
    facts = progress.model_dump(mode="json") | {"format": version}
    if version > 1:
        facts["checksum"] = _checksum(facts)
    write_whole(checkpoint / _PROGRESS, json.dumps(facts, indent=1))


def write_sums(checkpoint: Path, sums: Sums) -> None:
    write_whole(checkpoint / _SUMS, json.dumps(sums))


def verify(checkpoint: Path, only: str | None = None) -> None:
    """Reads all files, or `only` one kind. Of format 1, nothing but their shape can be checked."""
    sums = _read_sums(checkpoint)
    for kind in [only] if only else sums:
        if not (path := tensor_path(checkpoint, kind)).exists():
            raise Damaged(path, f"is missing, or {_SUMS} names it wrongly")
        TensorFile(path).verify(sums[kind])


def _read_sums(checkpoint: Path) -> Sums:
    if read_progress(checkpoint).format == 1:
        return {path.stem: [] for path in checkpoint.glob("*.safetensors")} | {WEIGHTS: []}
    with contextlib.suppress(ValueError):
        sums = TypeAdapter(Sums).validate_json(read_small(checkpoint / _SUMS))
        if WEIGHTS in sums and all(kind.isidentifier() for kind in sums):
            return sums
    raise Damaged(checkpoint / _SUMS, "is missing or unreadable")


def untouched(checkpoint: Path) -> bool:
    """Whether it holds nothing but what mgpu wrote. Hidden files are left by file systems and browsers."""
    try:
        own = {_PROGRESS, _SUMS, *(tensor_path(checkpoint, kind).name for kind in _read_sums(checkpoint))}
        names = {path.name for path in checkpoint.iterdir() if not path.name.startswith(".")}
    except (InputError, OSError):
        return False
    return names <= own and not checkpoint.is_symlink()


def identity(checkpoint: Path) -> int | None:
    """Tells apart two checkpoints of one name, as two hosts may have."""
    paths = [path for name in (_PROGRESS, _SUMS) if (path := checkpoint / name).is_file()]
    return zlib.crc32(b"".join(map(read_small, paths))) if paths else None
