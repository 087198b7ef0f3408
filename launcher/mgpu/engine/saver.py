"""Writes a checkpoint while training goes on.

Weights and optimizer state change only at the end of a step, so a thread copies them to the host during the
next step's passes, and then writes the copy. The control message of a later step says that all ranks have
written, upon which rank 0's thread completes the checkpoint. Only the main thread talks to other ranks.
"""

import math
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mgpu.comm.world import World
from mgpu.errors import MgpuError
from mgpu.files import writing
from mgpu.limits import available_memory
from mgpu.run.checkpoints import Checkpoints, Progress, Sums, tensor_path
from mgpu.run.tensor_files import Range, Shapes, fill


@dataclass(frozen=True)
class _Save:
    checkpoints: Checkpoints
    partial: Path
    progress: Progress
    keep: int | None
    sums: Future[Sums]


class Saver:
    """Writes this rank's share of each checkpoint on a background thread."""

    def __init__(self, world: World, shapes: dict[str, Shapes]) -> None:
        self.patient: Callable[[], AbstractContextManager[None]] = nullcontext
        """Surrounds each wait for the disk."""
        self.committed: Callable[[], None] = lambda: None
        """Called on rank 0's saving thread when a checkpoint has got its name."""
        self.failed = False
        """Whether a save has failed, so that another is not worth trying."""
        self.stalled = 0.0
        """Seconds that training has stood still for saves."""
        self._world, self._shapes = world, shapes
        self._thread, self._copied = ThreadPoolExecutor(1, "saving"), threading.Event()
        self._copied.set()
        self._save: _Save | None = None
        self._commit: Future[None] | None = None

    @contextmanager
    def _stalling(self) -> Iterator[None]:
        start, before = time.perf_counter(), self.stalled
        try:
            with self.patient():
                yield
        except MgpuError:
            self.failed = True
            raise
        self.stalled = before + time.perf_counter() - start

    def start(
        self,
        checkpoints: Checkpoints,
        progress: Progress,
        keep: int | None,
        state: dict[str, Iterable[Range]],
    ) -> None:
        """All ranks call this together. `state` must stay as it is until `release` returns."""
        with self._stalling():
            self.finish()
            partial = None
            if self._world.rank == 0:
                with writing(checkpoints.folder):
                    if checkpoints.path(progress.step).exists():
                        checkpoints.update(progress, keep)
                    else:
                        partial = checkpoints.begin(self._shapes)
            if partial := self._world.share(partial)[0]:
                self._copied.clear()
                sums = self._thread.submit(self._write, partial, progress.step, state)
                self._save = _Save(checkpoints, partial, progress.model_copy(deep=True), keep, sums)

    def _write(self, partial: Path, step: int, state: dict[str, Iterable[Range]]) -> Sums:
        def finite(ranges: Iterable[Range]) -> Iterator[Range]:
            for name, start, values in ranges:
                if not np.isfinite(values).all():
                    raise MgpuError(
                        f"{name} or its optimizer state is not finite after step {step}, "
                        "which was not saved. Try a lower train.learning_rate or train.clip_norm."
                    )
                yield name, start, values

        try:
            size = sum(4 * math.prod(shape) for shapes in self._shapes.values() for shape in shapes.values())
            if size < available_memory() // 2:  # Otherwise training waits for the disk.
                state = {kind: list(ranges) for kind, ranges in state.items()}
                self._copied.set()
            if not partial.is_dir():
                raise MgpuError(
                    f"Rank {self._world.rank} cannot see {partial.parent}. All hosts must share it."
                )
            with writing(partial.parent):
                return {
                    kind: fill(tensor_path(partial, kind), shapes, finite(state.pop(kind)))
                    for kind, shapes in self._shapes.items()
                }
        finally:
            self._copied.set()

    def release(self) -> None:
        """Waits until the state may change."""
        if not self._copied.is_set():
            with self._stalling():
                self._copied.wait()

    def written(self) -> bool:
        """Whether this rank has written its share of a save. Raises what went wrong in completing one."""
        if self._commit and self._commit.done() and self._commit.exception():
            self.failed = True
            self._commit.result()
        return self._save is not None and self._save.sums.done()

    def complete(self) -> None:
        """All ranks call this together, best when all have written."""
        if not (save := self._save):
            return
        with self._stalling():
            try:
                sums, error = save.sums.result(), None
            except MgpuError as failure:
                sums, error = {}, failure
            results, self._save = self._world.share((sums, error)), None
            if errors := [error for _, error in results if error]:
                if self._world.rank == 0:
                    shutil.rmtree(save.partial, ignore_errors=True)
                self._world.share(None)
                raise errors[0]
            if self._world.rank == 0:
                shares = [sums for sums, _ in results]
                self._commit = self._thread.submit(_commit, save, shares, self.committed)

    def finish(self) -> None:
        """All ranks call this together. Returns when the last save is complete."""
        self.complete()
        with self._stalling():
            if self._commit:
                self._commit.result()
            self._world.share(None)


def _commit(save: _Save, shares: list[Sums], then: Callable[[], None]) -> None:
    sums = {kind: sorted({part for share in shares for part in share[kind]}) for kind in shares[0]}
    with writing(save.checkpoints.folder):
        save.checkpoints.commit(save.partial, save.progress, sums, save.keep)
        then()
