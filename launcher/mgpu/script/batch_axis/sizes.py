"""Rules for arithmetic on shapes, and for sums over the rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.script.batch_axis.facts import Node, NoRule, RowSum, Sizes, is_fixed, is_zero, require, summed_power

_QUOTIENTS = ("RealDiv", "DivNoNan", "FloorDiv")
_LINEAR = """Identity StopGradient EnsureShape Neg Reshape Squeeze ExpandDims Transpose StridedSlice Slice Sum
    Mean Cumsum ReverseV2 GatherV2 Tile BroadcastTo Unpack""".split()  # noqa: SIM905


def _index(node: Node) -> tuple[Any, ...]:
    bounds = [node.known(i) for i in (1, 2, 3)]

    def filled(part: Any) -> Any:
        if isinstance(part, slice):
            entries = zip(bounds, (part.start, part.stop, part.step), strict=True)
            return slice(*(None if entry is None else bound[entry] for bound, entry in entries))
        return bounds[0][part] if isinstance(part, int) else part

    return tuple(map(filled, node.slices()))


_SELECTIONS: dict[str, Callable[[Node, np.ndarray], Any]] = {
    "Identity": lambda node, x: x,
    "Cast": lambda node, x: x,
    "StridedSlice": lambda node, x: x[_index(node)],
    "GatherV2": lambda node, x: x[node.known(1)],
    "BroadcastTo": lambda node, x: np.broadcast_to(x, node.known(1)),
    "Reshape": lambda node, x: x.reshape(node.known(1)),
    "ExpandDims": lambda node, x: np.expand_dims(x, node.known(1).item()),
    "Squeeze": lambda node, x: x.squeeze(),
}


def of_sizes(node: Node) -> list[Sizes]:
    """For an operation whose inputs are all sizes or fixed."""
    kind, first = node.op.type, node.sizes(0)
    require(first.factor.ndim <= 1 and node.output_rank <= 1 and node.op.outputs[0].dtype != tf.bool)
    if kind in _SELECTIONS:
        require(kind != "Cast" or (first.power >= 0).all())
        return [Sizes(*(np.asarray(_SELECTIONS[kind](node, x)) for x in (first.factor, first.power)))]
    if kind == "Unpack":
        return [Sizes(np.asarray(f), np.asarray(p)) for f, p in zip(first.factor, first.power, strict=True)]
    if kind in ("Pack", "ConcatV2"):
        parts = [node.sizes(i) for i in range(node.op.get_attr("N"))]
        return [Sizes(np.hstack([x.factor for x in parts]), np.hstack([x.power for x in parts]))]
    if kind == "Range":
        numbers = np.arange(int(node.known(0)), int(node.known(1)), int(node.known(2)), dtype=float)
        return [Sizes(numbers, np.zeros(numbers.shape, int))]
    if kind == "Prod":
        require(node.known(1).size == 1)
        keep = node.op.get_attr("keep_dims")
        return [
            Sizes(np.asarray(first.factor.prod(keepdims=keep)), np.asarray(first.power.sum(keepdims=keep)))
        ]
    require(len(node.facts) == 2)
    return [_of_two(kind, first, node.sizes(1))]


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


def of_sums(node: Node) -> RowSum:
    """For an operation on sums over the rows. Its result is such a sum if it is linear in them."""
    op, facts = node.op, node.facts
    powers = [summed_power(fact) for fact in facts]
    floating = op.outputs[0].dtype.is_floating
    if op.type in ("AddV2", "AddN", "Sub", "Pack"):
        terms = {power for power, x in zip(powers, op.inputs, strict=True) if not is_zero(x)}
        require(len(terms) == 1)
        power = terms.pop()
    elif op.type == "Mul" or (op.type in _QUOTIENTS and op.type != "FloorDiv"):
        if op.type == "Mul" and isinstance(facts[1], RowSum):
            facts, powers = facts[::-1], powers[::-1]
        if powers[0] is None or powers[1] is None or isinstance(facts[1], RowSum):
            raise NoRule
        scale = powers[1] + 1  # The power of the count of rows in the other operand.
        power = powers[0] + (scale if op.type == "Mul" else -scale)
    else:
        rounds = op.type in ("Cast", "Mean") and not floating
        require(op.type in (*_LINEAR, "Cast") and not rounds and all(map(is_fixed, facts[1:])))
        power = powers[0]
    if power is None:
        raise NoRule
    return RowSum(power)
