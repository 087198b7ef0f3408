"""The state that each row of a stream hands from one step to the next, and its place in a checkpoint."""

import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from mgpu.engine.chain import Chain
from mgpu.engine.layout import Plan
from mgpu.engine.optimizer import Reader
from mgpu.engine.passes import States
from mgpu.engine.split import Splitter


class Carry:
    """The recurrent state of a rank's own rows, by micro-batch. A checkpoint holds the whole batch's."""

    def __init__(self, chain: Chain, plan: Plan, splitter: Splitter, rank: int) -> None:
        stage, copy = plan.layout.place(rank)
        self.states: dict[int, States] = {}
        self.shapes = {
            f"{block}/{index}": (splitter.batch_size, *spec.shape[1:])
            for block, specs in chain.states.items()
            for index, spec in enumerate(specs)
        }
        self._specs = {block: specs for block, specs in chain.states.items() if plan.stage_of[block] == stage}
        self._rows = [parts[copy] for parts in splitter.evenly(splitter.batch_size)]
        self._padded = splitter.worst_rows

    def dump(self, kind: str) -> Iterator[tuple[str, int, np.ndarray]]:
        for rows, states in zip(self._rows, self.states.values(), strict=False):
            if not len(rows):
                continue
            for block, tensors in states.items():
                for index, x in enumerate(tensors):
                    values = tf.cast(x, tf.float32).numpy()[: len(rows)]
                    yield f"{block}/{index}", rows[0] * values[0].size, values.ravel()

    def load(self, kind: str, read: Reader) -> None:
        def tensor(name: str, spec: tf.TensorSpec, rows: np.ndarray) -> tf.Tensor:
            values = np.zeros((self._padded, *spec.shape[1:]), np.float32)
            if len(rows):
                read(name, rows[0] * math.prod(spec.shape[1:]), values[: len(rows)].ravel())
            return tf.cast(values, spec.dtype)

        self.states = {
            micro: {
                block: [tensor(f"{block}/{index}", spec, rows) for index, spec in enumerate(specs)]
                for block, specs in self._specs.items()
            }
            for micro, rows in enumerate(self._rows)
        }
