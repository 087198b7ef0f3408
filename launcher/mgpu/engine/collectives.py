"""What a script's graph asks of the other copies of its stage, and how their results are joined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.comm.world import Ranks, World
from mgpu.engine.program import Task

SUM, STACK, GATHER_ROWS, EXCHANGE, CALLBACK = "sum", "stack", "gather", "exchange", "script"
"""The kinds of task. `GATHER_ROWS` has an axis for its number, and `CALLBACK` a node of the script's.
`EXCHANGE` gives each rank the tensors of all, of any shapes. Its last input only orders it, as does a second
input of `SUM`."""

_REDUCTIONS: dict[str, Any] = {"Sum": np.sum, "Max": np.max, "Min": np.min, "All": np.all, "Any": np.any}


@dataclass(frozen=True)
class Combination:
    """How a value follows from its parts: by a reduction, their `Rows` or `Sizes`, or the `Whole` of one."""

    kind: str
    axis: int = 0
    grows: tuple[bool, ...] = ()
    """For the `Sizes` of a tensor: those that count its rows."""

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        if self.kind == "Whole" or len(parts) == 1:
            return parts[0]
        if self.kind == "Rows":
            return np.concatenate(parts, self.axis)
        stacked = np.stack(parts)
        if self.kind == "Sizes":
            return np.where(np.reshape(self.grows, parts[0].shape), stacked.sum(0, stacked.dtype), parts[0])
        if self.kind == "Sum" and stacked.dtype.itemsize == 2:
            return stacked.astype(np.float32).sum(0).astype(stacked.dtype)
        return np.asarray(_REDUCTIONS[self.kind](stacked, 0), stacked.dtype)


def row_ranges(rows: int, parts: int) -> list[range]:
    """A batch's rows in consecutive parts, the longer ones first."""
    each, more = divmod(rows, parts)
    return [range(i * each + min(i, more), (i + 1) * each + min(i + 1, more)) for i in range(parts)]


class Collectives:
    """Performs the tasks of a rank's programs."""

    def __init__(self, world: World, group: Ranks, callback: Callable[[int, list[Any]], list[Any]]) -> None:
        """`callback` has the script's process run one of its nodes on these arrays."""
        self._world, self._group, self._callback = world, group, callback

    def __call__(self, tasks: list[Task]) -> list[list[Any]]:
        return [self.perform(task) for task in tasks]

    def perform(self, task: Task) -> list[Any]:
        if task.kind == CALLBACK:
            return self._callback(task.number, [np.asarray(x) for x in task.inputs])
        if task.kind == SUM:
            return [self._world.all_reduce(self._group, task.inputs[0])]
        if task.kind == EXCHANGE:
            return [x for own in self._world.share([np.asarray(x) for x in task.inputs[:-1]]) for x in own]
        if task.kind == STACK:
            return [self._stacked(*task.inputs)]
        x, counts = task.inputs
        return [self._all_rows(x, counts, task.number)]

    def _stacked(self, x: tf.Tensor) -> tf.Tensor:
        """A GPU's int32 and its scalars may lie in the host's memory, where NCCL cannot reach them."""
        wire = tf.int64 if x.dtype in (tf.int32, tf.bool) else x.dtype
        return tf.cast(self._world.all_gather(self._group, tf.cast(x, wire)[None]), x.dtype)

    def _all_rows(self, x: tf.Tensor, counts: tf.Tensor, axis: int) -> tf.Tensor:
        own, rows = np.asarray(counts).tolist()
        each, parts = x.shape[axis] // own, row_ranges(rows, len(self._group))
        padding = np.zeros((x.shape.rank, 2), np.int32)
        padding[axis, 1] = each * (len(parts[0]) - own)
        padded = tf.unstack(self._stacked(tf.pad(x, padding)))
        return tf.concat(
            [
                y[(slice(None),) * axis + (slice(each * len(part)),)]
                for y, part in zip(padded, parts, strict=True)
            ],
            axis,
        )
