"""The checkpoint format. Free of TensorFlow.

A checkpoint is a folder `step-N` with `progress.json` and one safetensors file for the weights, for each
optimizer slot, and for carried state. These hold whole float32 tensors by name, whatever layout wrote them:
each rank writes its ranges into the shared files. The folder gets its name only once it is complete.
Format 2 adds `checksums.json`, for those ranges, and a checksum inside `progress.json`.
"""

import contextlib
import errno
import functools
import json
import logging
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter

from mgpu.errors import InputError, MgpuError
from mgpu.files import read_small, sync, unused, write_whole
from mgpu.loss_scale import LossScale
from mgpu.recipe.settings import Precision
from mgpu.tensor_files import Damaged, Shapes, Sum, TensorFile, create

FORMAT = 2
WEIGHTS, CARRIED = "weights", "carried"
CHECKPOINTED = ".checkpointed"
"""An empty file in a run folder, from its first checkpoint on. It tells a lost folder from a new one."""

Sums = dict[str, list[Sum]]
"""By the kind of file."""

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


def _write_progress(checkpoint: Path, progress: Progress, version: int) -> None:
    facts = progress.model_dump(mode="json") | {"format": version}
    facts |= {"checksum": _checksum(facts)} if version > 1 else {}
    write_whole(checkpoint / _PROGRESS, json.dumps(facts, indent=1))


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


def _untouched(checkpoint: Path) -> bool:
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


@functools.cache
def _warn_once(text: str) -> None:
    logging.getLogger("mgpu").warning(text)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))

    def require_reachable(self) -> None:
        if self.folder.is_symlink() and not self.folder.is_dir():
            raise InputError(
                f"{self.folder} is a link to {self.folder.readlink()}, which is missing. "
                "Mount or restore that folder."
            )

    def _first(
        self, steps: Iterable[int], check: Callable[[Path], object]
    ) -> tuple[Progress, dict[int, Damaged]]:
        """The first of these checkpoints that passes, and the flaws of those before it."""
        flaws: dict[int, Damaged] = {}
        for step in steps:
            try:
                if (progress := read_progress(self.path(step))).step != step:
                    raise Damaged(self.path(step), f"holds step {progress.step}")
                check(self.path(step))
                return progress, flaws
            except Damaged as flaw:
                flaws[step] = flaw
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                flaws[step] = Damaged(self.path(step), "cannot be read from the disk")
        advice = f"No checkpoint in {self.folder} is sound. Restore one from a copy, or start a new run."
        raise InputError("\n".join([*map(str, flaws.values()), advice]))

    def latest(self) -> Progress | None:
        """Without reading its tensors."""
        self.require_reachable()
        return self._first(steps[::-1], lambda _: None)[0] if (steps := self.steps()) else None

    def set_aside_damaged(self) -> list[str]:
        """Leaves a verified checkpoint as the latest. Returns a warning for each that it had to pass over."""
        if not (steps := self.steps()):
            return []
        progress, flaws = self._first(steps[::-1], verify)
        warnings = []
        for step, flaw in flaws.items():
            kept = self.path(step).rename(unused(self.folder / f"damaged-step-{step}"))
            warnings.append(f"{flaw} Skipping that checkpoint, which is kept as {kept.name}.")
        if flaws:
            self._link_best(progress)
        return warnings

    def preferred(self) -> Path:
        """The best checkpoint, or the latest of a run that never validated, with its weights verified."""
        latest = self.latest()
        if latest is None:
            raise InputError(f"{self.folder.parent} holds no checkpoint. Name a run folder that has trained.")
        order = [latest.best_step or self.steps()[-1], *self.steps()[::-1]]
        progress, flaws = self._first(dict.fromkeys(order), lambda path: verify(path, WEIGHTS))
        for flaw in flaws.values():
            _warn_once(f"{flaw} Using the checkpoint of step {progress.step} instead.")
        return self.path(progress.step)

    def _partial(self) -> Path:
        """A new name each time, so that no host's cache and no stale process can mean an older folder."""
        return self.folder / f"partial-{secrets.token_hex(4)}"

    def _sweep(self) -> None:
        for path in self.folder.glob("partial*"):
            if re.fullmatch(r"partial-[0-9a-f]{8}", path.name):
                shutil.rmtree(path, ignore_errors=True)

    def begin(self, kinds: dict[str, Shapes]) -> Path:
        """A partial checkpoint, whose files are to be filled."""
        self._sweep()
        (partial := self._partial()).mkdir(parents=True)
        try:
            for kind, shapes in kinds.items():
                create(tensor_path(partial, kind), shapes)
        except OSError:
            self._sweep()
            raise
        return partial

    def commit(self, partial: Path, progress: Progress, sums: Sums, keep: int | None) -> None:
        """Reads a partial checkpoint back and gives it its name. Only then are older ones pruned."""
        try:
            write_whole(partial / _SUMS, json.dumps(sums))
            _write_progress(partial, progress, FORMAT)
            verify(partial)
            sync(partial)
            partial.rename(self.path(progress.step))
        except Damaged as flaw:
            raise MgpuError(f"{flaw} The file system did not keep what was just written to it.") from None
        finally:
            self._sweep()
        self._prune(progress, keep)

    def update(self, progress: Progress, keep: int | None) -> None:
        """For a checkpoint that has been validated since it was written."""
        path = self.path(progress.step)
        _write_progress(path, progress, read_progress(path).format)
        sync(path)
        self._prune(progress, keep)

    def _link_best(self, progress: Progress) -> None:
        link = self.folder / "next-best"
        link.unlink(missing_ok=True)
        if (best := self.folder / "best").exists() and not best.is_symlink():
            best.rename(unused(best))  # `scp -r` and `cp -L` copy a link as the folder that it points to.
        if progress.best_step is not None and self.path(progress.best_step).exists():
            link.symlink_to(self.path(progress.best_step).name)
            link.replace(best)
        elif best.is_symlink():
            best.unlink()

    def _prune(self, progress: Progress, keep: int | None) -> None:
        self._link_best(progress)
        sync(self.folder)
        for step in self.steps()[:-keep] if keep else ():
            if step not in (progress.best_step, *progress.former_bests) and _untouched(self.path(step)):
                self.path(step).rename(self._partial())
        self._sweep()
