"""A run's `checkpoints` folder: finding a sound checkpoint, adding one, and pruning the old."""

import contextlib
import errno
import functools
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from mgpu.errors import InputError, MgpuError
from mgpu.files import read_small, sync, unused, write_whole
from mgpu.run.checkpoints.format import (
    FORMAT,
    WEIGHTS,
    Progress,
    Sums,
    read_progress,
    tensor_path,
    untouched,
    verify,
    write_progress,
    write_sums,
)
from mgpu.run.tensor_files import Damaged, Shapes, create

CHECKPOINTED = ".checkpointed"
"""An empty file in a run folder, from its first checkpoint on. It tells a lost folder from a new one."""
_OWNER = ".owner"


@functools.cache
def _warn_once(text: str) -> None:
    logging.getLogger("mgpu").warning(text)


class Checkpoints:
    """The checkpoints of one run, by step."""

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

    def note_owner(self) -> None:
        """A copy of a run has a link to the same folder, and would prune the original's checkpoints."""
        if self.folder.is_symlink():
            write_whole(self.folder / _OWNER, os.fsencode(self.folder.parent.resolve()))

    def require_unshared(self) -> None:
        """The run may have moved, so the owner counts only while its own link leads here."""
        with contextlib.suppress(ValueError, OSError):
            owner = Path(os.fsdecode(read_small(self.folder / _OWNER)))
            shared = self.folder.is_symlink() and (owner / self.folder.name).samefile(self.folder)
            if shared and not owner.samefile(self.folder.parent):
                raise InputError(
                    f"{self.folder} is a link to the checkpoints of the run {owner}. "
                    "Put a copy of them in its place."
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
        """The latest checkpoint's progress, found without reading its tensors."""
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
            write_sums(partial, sums)
            write_progress(partial, progress, FORMAT)
            verify(partial)
            sync(partial)
            partial.rename(self.path(progress.step))
        except Damaged as flaw:
            raise MgpuError(f"{flaw} The file system did not keep what was just written to it.") from None
        finally:
            self._sweep()
        self._prune(progress, keep)

    def update(self, progress: Progress, keep: int | None) -> None:
        """Rewrites the progress of a checkpoint that has been validated since it was written."""
        path = self.path(progress.step)
        write_progress(path, progress, read_progress(path).format)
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
            if step not in (progress.best_step, *progress.former_bests) and untouched(self.path(step)):
                self.path(step).rename(self._partial())
        self._sweep()
