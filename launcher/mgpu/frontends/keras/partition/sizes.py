"""Rules for arithmetic on shapes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.frontends.keras.partition.facts import NoRule, Operands, Sizes, require

_QUOTIENTS = ("RealDiv", "DivNoNan", "FloorDiv")


def _index(op: Operands) -> tuple[Any, ...]:
    bounds = [op.known(i) for i in (1, 2, 3)]

    def filled(part: Any) -> Any:
        if isinstance(part, slice):
            entries = zip(bounds, (part.start, part.stop, part.step), strict=True)
            return slice(*(None if entry is None else bound[entry] for bound, entry in entries))
        return bounds[0][part] if isinstance(part, int) else part

    return tuple(map(filled, op.slices()))


_SELECTIONS: dict[str, Callable[[Operands, np.ndarray], Any]] = {
    "Identity": lambda op, x: x,
    "Cast": lambda op, x: x,
    "StridedSlice": lambda op, x: x[_index(op)],
    "Slice": lambda op, x: x[op.known(1).item() :][: None if op.known(2) == -1 else op.known(2).item()],
    "GatherV2": lambda op, x: x[op.known(1)],
    "BroadcastTo": lambda op, x: np.broadcast_to(x, op.known(1)),
    "Reshape": lambda op, x: x.reshape(op.known(1)),
    "ExpandDims": lambda op, x: np.expand_dims(x, op.known(1).item()),
    "Squeeze": lambda op, x: x.squeeze(),
}


def of_sizes(op: Operands) -> list[Sizes]:
    """For an operation whose inputs are all sizes or whole."""
    kind, first = op.node.type, op.sizes(0)
    require(first.factor.ndim <= 1 and op.output_rank <= 1 and op.node.outputs[0].dtype != tf.bool)
    if kind in _SELECTIONS:
        require(kind != "Cast" or (first.power >= 0).all())
        return [Sizes(*(np.asarray(_SELECTIONS[kind](op, x)) for x in (first.factor, first.power)))]
    if kind == "Unpack":
        return [Sizes(np.asarray(f), np.asarray(p)) for f, p in zip(first.factor, first.power, strict=True)]
    if kind in ("Pack", "ConcatV2"):
        parts = [op.sizes(i) for i in range(op.attribute("N"))]
        return [Sizes(np.hstack([x.factor for x in parts]), np.hstack([x.power for x in parts]))]
    if kind == "Range":
        numbers = np.arange(int(op.known(0)), int(op.known(1)), int(op.known(2)), dtype=float)
        return [Sizes(numbers, np.zeros(numbers.shape, int))]
    if kind == "Prod":
        require(op.known(1).size == 1)
        keep = op.attribute("keep_dims")
        return [
            Sizes(np.asarray(first.factor.prod(keepdims=keep)), np.asarray(first.power.sum(keepdims=keep)))
        ]
    require(len(op.facts) == 2)
    return [_of_two(kind, first, op.sizes(1))]


def _of_two(kind: str, first: Sizes, second: Sizes) -> Sizes:
    if kind == "Mul":
        return Sizes(np.asarray(first.factor * second.factor), np.asarray(first.power + second.power))
    if kind in _QUOTIENTS and second.factor.all():
        factor, power = np.asarray(first.factor / second.factor), np.asarray(first.power - second.power)
        if kind == "FloorDiv":
            require(((power == 0) | ((power > 0) & (factor % 1 == 0))).all())
            return Sizes(np.asarray(np.floor(factor)), power)
        return Sizes(factor, power)
    if kind in ("Maximum", "BroadcastArgs") and first.factor.shape == second.factor.shape:
        is_one = [(x.factor == 1) & (x.power == 0) for x in (first, second)]
        require(((first.power == second.power) | is_one[0] | is_one[1]).all())
        factor, power = np.maximum(first.factor, second.factor), np.maximum(first.power, second.power)
        return Sizes(np.asarray(factor), np.asarray(power))
    if kind in ("AddV2", "Sub"):
        require(((first.power == second.power) | (first.factor == 0)).all())
        factor = np.asarray(first.factor + second.factor if kind == "AddV2" else first.factor - second.factor)
        return Sizes(factor, np.broadcast_to(second.power, factor.shape))
    raise NoRule
