"""The weights that a fine-tuned run starts from: its base's, with vocabularies matched by token."""

import math
from pathlib import Path

import numpy as np

from mgpu.data.learnt import inheritable, inherited_in
from mgpu.engine.optimizer import Reader
from mgpu.errors import InputError
from mgpu.model import Task, Vocabulary
from mgpu.run.checkpoints import WEIGHTS, tensor_path
from mgpu.run.tensor_files import Shapes, TensorFile

_FRESH = -1
_CHUNK = 1 << 20
"""Elements whose places in the base are worked out at once."""


def _base_rows(own: Vocabulary, base: Vocabulary, count: int, base_count: int) -> np.ndarray:
    """The base's row for each of `count` rows. One that has no token in either table stays where it is."""
    rows = np.arange(count)
    rows[base_count:] = _FRESH
    rows[[row for row in base.ids.values() if row < count]] = _FRESH
    rows[list(own.ids.values())] = _FRESH
    for token in own.ids:
        if token in base.ids:
            rows[own.ids[token]] = base.ids[token]
    return rows


class Inherited:
    """Reads the base's weights as ranges of this model's whole tensors, so every layout gets the same."""

    def __init__(
        self, task: Task, data: Path, run: Path, checkpoint: Path, shapes: Shapes, fresh: Reader
    ) -> None:
        """`data` is this run's prepared folder, and `run` the base. `fresh` gives the rows of new tokens."""
        self._file, self._shapes, self._fresh = TensorFile(tensor_path(checkpoint, WEIGHTS)), shapes, fresh
        self._moved: dict[str, tuple[int, np.ndarray]] = {}
        """The axis that has the tokens and the base's row for each, by the weight's name."""
        if (prepared_with := inherited_in(data)) and inheritable(prepared_with) != inheritable(run / "data"):
            raise InputError(
                f"Another run has taken the place of {run} since this launch began. Launch again."
            )
        expected, found = dict(shapes), self._file.shapes
        for own, base in zip(task.vocabularies(data), task.vocabularies(run / "data"), strict=True):
            for name, axis in own.weights.items():
                if name not in shapes:
                    raise InputError(f"The model's vocabulary names {name}, which is none of its weights.")
                if len(found.get(name, ())) == len(shapes[name]):
                    count, base_count = shapes[name][axis], found[name][axis]
                    expected[name] = (*shapes[name][:axis], base_count, *shapes[name][axis + 1 :])
                    rows = _base_rows(own, base, count, base_count)
                    if not np.array_equal(rows, np.arange(base_count)):
                        self._moved[name] = axis, rows
        self._file.require(expected)
        if unused := [name for name in found if name not in shapes]:
            raise InputError(
                f"{checkpoint} has {unused[0]}, and this model does not. Use the base's model keys, "
                f"which are in {run / 'recipe.yaml'}."
            )

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        if name not in self._moved:
            return self._file.read(name, start, into)
        axis, rows = self._moved[name]
        shape, base = self._shapes[name], self._file.mapped(name)
        split = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        base = base.reshape(split[0], -1, split[2])
        self._fresh(name, start, into)
        for done in range(0, len(into), _CHUNK):
            part = into[done : done + _CHUNK]
            before, row, after = np.unravel_index(np.arange(len(part)) + start + done, split)
            known = rows[row] != _FRESH
            part[known] = base[before[known], rows[row[known]], after[known]]
