"""Applying the rules to a graph, and to the functions, branches and loops inside it."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import get_gradient_function

from mgpu.script.batch_axis import moves  # noqa: F401  Importing it adds its rules.
from mgpu.script.batch_axis.facts import (
    Fact,
    Fixed,
    Mixed,
    Node,
    NoRule,
    PerRow,
    RowSum,
    Sizes,
    is_fixed,
    require,
)
from mgpu.script.batch_axis.rules import RULES
from mgpu.script.batch_axis.sizes import of_sizes, of_sums

_READ_NO_ROWS = ("TensorListReserve", "EmptyTensorList", "TensorListLength")
_UNREADABLE = (NoRule, IndexError, ValueError)
"""The last two are NumPy's, for an operation in a form that its rule did not foresee."""


class Follower:
    """Finds the fact of any tensor in a graph, from those of its sources. All other sources are fixed."""

    def __init__(self, sources: Sequence[tf.Tensor], facts: Sequence[Fact]) -> None:
        self._facts: dict[str, Fact] = {x.name: fact for x, fact in zip(sources, facts, strict=True)}
        self.kinds: set[str] = set()
        """Of the operations that it has passed."""

    def fact(self, x: tf.Tensor) -> Fact:
        pending = [x]
        while pending:
            op = pending[-1].op
            if pending[-1].name in self._facts:
                pending.pop()
            elif missing := [source for source in op.inputs if source.name not in self._facts]:
                pending += missing
            else:
                found = self._apply(Node(op, [self._facts[source.name] for source in op.inputs]))
                self._facts |= {output.name: fact for output, fact in zip(op.outputs, found, strict=True)}
        return self._facts[x.name]

    def _apply(self, node: Node) -> Sequence[Fact]:
        op, facts = node.op, node.facts
        self.kinds.add(op.type)
        try:
            match op.type:
                case "PartitionedCall" | "StatefulPartitionedCall":
                    return self._call(op, "f", facts)
                case "If" | "StatelessIf":
                    return self._branches(node)
                case "While" | "StatelessWhile":
                    return self._loop(node)
                case "IdentityN":
                    return self._custom_gradient(node)
            found = _plain(node)
        except _UNREADABLE:
            earlier = [fact for fact in facts if isinstance(fact, Mixed)]
            summed = any(isinstance(fact, RowSum) for fact in facts)
            found = earlier[0] if earlier else Mixed(op.type, op.name, summed)
        return found if isinstance(found, list) else [found] * len(op.outputs)

    def _call(self, op: tf.Operation, function: str, facts: list[Fact]) -> list[Fact]:
        graph = op.graph._get_function(op.get_attr(function).name).graph
        inner = Follower(graph.inputs, facts)
        found = [inner.fact(x) for x in graph.outputs]
        self.kinds |= inner.kinds
        return found

    def _branches(self, node: Node) -> list[Fact]:
        op, (condition, *facts) = node.op, node.facts
        require(is_fixed(condition))
        one, other = (self._call(op, name, facts) for name in ("then_branch", "else_branch"))
        return [_either(op, *pair) for pair in zip(one, other, strict=True)]

    def _loop(self, node: Node) -> list[Fact]:
        """Goes through the body until no fact changes. An empty list takes that of its first item."""
        op, facts, before = node.op, node.facts, None
        while facts != before:
            before, results = facts, self._call(op, "body", facts)
            facts = [
                new if x.dtype == tf.variant and is_fixed(old) else _either(op, old, new)
                for x, old, new in zip(op.outputs, before, results, strict=True)
            ]
        require(is_fixed(self._call(op, "cond", facts)[0]))
        return facts

    def _custom_gradient(self, node: Node) -> list[Fact]:
        """A gradient that is clipped by its norm, say, mixes rows on the way back."""
        op = node.op
        self._facts |= {x.name: fact for x, fact in zip(op.outputs, node.facts, strict=True)}
        if "_gradient_op_type" not in op.node_def.attr or all(map(is_fixed, node.facts)):
            return node.facts
        gradients = []
        with op.graph.as_default(), suppress(NotImplementedError):  # A gradient need not have one itself.
            gradients = get_gradient_function(op)(op, *(tf.raw_ops.ZerosLike(x=x) for x in op.outputs))
        for fact, gradient in zip(node.facts, gradients, strict=False):
            if isinstance(fact, PerRow) and isinstance(gradient, tf.Tensor):
                found = self.fact(gradient)
                require(not (isinstance(found, Mixed) and found.summed))
        return node.facts


def _either(op: tf.Operation, one: Fact, other: Fact) -> Fact:
    """The fact of a tensor that may be either of two."""
    if one == other or isinstance(one, Mixed):
        return one
    if is_fixed(one) and is_fixed(other):
        return Fixed()
    return other if isinstance(other, Mixed) else Mixed(op.type, op.name)


def _plain(node: Node) -> Fact | list[Fact]:
    kind, facts = node.op.type, node.facts
    if kind in _READ_NO_ROWS:
        return Fixed()
    require(not any(isinstance(fact, Mixed) for fact in facts))
    if kind == "Shape":
        return node.shape(0)
    if kind in ("Size", "Rank"):
        shape = node.shape(0)
        factor, power = (shape.factor.prod(), shape.power.sum()) if kind == "Size" else (node.rank(0), 0)
        return Sizes(np.asarray(factor, float), np.asarray(power))
    if kind == "Identity":
        return facts[0]
    if all(map(is_fixed, facts)):
        with suppress(*_UNREADABLE):  # Later rules need to know axes and shapes.
            if facts and node.op.outputs[0].dtype.is_integer:
                return [*of_sizes(node)]
        return Fixed()
    if all(isinstance(fact, Fixed | Sizes) for fact in facts):
        with suppress(*_UNREADABLE):
            return [*of_sizes(node)]
    if any(isinstance(fact, RowSum) for fact in facts):
        return of_sums(node)
    require(kind in RULES)
    return RULES[kind](node)
