"""Following the batch axis through a step, to find the operations that a rank can run on its own rows.

Any other operation runs on whole values, which is always right. A gradient function needs no rules: it can
run on a rank's rows whenever its forward operation does, and each gradient is then the dual of its tensor.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import tensorflow as tf

from mgpu.compat.graphs import FUNCTION_ATTRIBUTES, called_graphs, is_stateful
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition import moves  # noqa: F401  Importing `moves` adds its rules.
from mgpu.frontends.keras.partition.facts import (
    Fact,
    NoRule,
    Opaque,
    Operands,
    Partial,
    PerRow,
    Sizes,
    Whole,
    is_whole,
    require,
)
from mgpu.frontends.keras.partition.graph import Node, Value
from mgpu.frontends.keras.partition.placement import traced_operation
from mgpu.frontends.keras.partition.rules import RULES
from mgpu.frontends.keras.partition.sizes import of_sizes

SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank")
_CONTAINERS = (
    "TensorListReserve",
    "EmptyTensorList",
    "TensorListPushBack",
    "TensorListElementShape",
    "OptionalFromValue",
)
"""The last three keep what a loop or a branch has computed, for its gradient."""
_UNREADABLE = (NoRule, IndexError, ValueError)
"""The last two are NumPy's, for an operation in a form that its rule did not foresee."""


class Propagation:
    """Applies the rules for operations to nodes, in their order."""

    def __init__(self, sources: dict[Value, Fact]) -> None:
        self.facts = dict(sources)
        self.operands: dict[Node, list[Fact]] = {}
        """For each node that a rank runs on its own part: the form in which it takes each input."""

    def fact(self, x: Value) -> Fact:
        return self.facts.get(x, Whole())

    def settle(self, node: Node, operands: list[Fact], outputs: Sequence[Fact]) -> None:
        self.operands[node] = operands
        self.facts.update(zip(node.outputs, outputs, strict=False))

    def visit(self, node: Node) -> None:
        facts = [*map(self.fact, node.inputs)]
        if node.type not in SHAPE_READERS:  # A part of a sum has the sum's shape, but is of no other use.
            facts = [Whole() if isinstance(fact, Partial) else fact for fact in facts]
        # A size may be the shape of a rank's tensor, or a number that describes the batch.
        as_numbers = [Whole() if isinstance(fact, Sizes) and not is_whole(fact) else fact for fact in facts]
        # A function or a list could hide a size that is taken in both ways.
        for operands in (
            [facts] if node.type in FUNCTION_ATTRIBUTES or Opaque() in facts else [facts, as_numbers]
        ):
            with suppress(*_UNREADABLE):
                outputs = _by_rule(Operands(node, operands))
                require(all(map(_has_room_for, node.outputs, outputs)))
                return self.settle(node, operands, outputs)


def _has_room_for(x: Value, fact: Fact) -> bool:
    """A step that knows its count of rows may have made that a constant anywhere."""
    if not isinstance(fact, PerRow) or x.dtype == tf.variant or x.shape.rank is None:
        return True
    return x.shape[fact.axis] is None


def _by_rule(op: Operands) -> list[Fact]:
    node, facts = op.node, op.facts
    if node.type in SHAPE_READERS:
        return [_measure(op, index) for index in range(len(facts))]
    if all(map(is_whole, facts)):  # Later rules need to know axes and shapes.
        require(facts and node.outputs and node.outputs[0].dtype.is_integer)
        return [*of_sizes(op)]
    if node.type in ("Identity", "IdentityN") or (node.type == "ZerosLike" and facts == [Opaque()]):
        return facts
    if node.type in _CONTAINERS:
        require(node.type != "TensorListReserve" or is_whole(facts[1]))
        return [Opaque()]
    if node.type in FUNCTION_ATTRIBUTES:
        return _of_function(op)
    if all(isinstance(fact, Whole | Sizes) for fact in facts) and node.outputs[0].dtype.is_integer:
        with suppress(*_UNREADABLE):
            return [*of_sizes(op)]
    require(
        node.type in RULES
        and (Opaque() not in facts or node.type in ("TensorListSetItem", "TensorListLength"))
    )
    return [RULES[node.type](op)] * len(node.outputs)


def _measure(op: Operands, index: int) -> Sizes:
    require(op.facts[index] != Opaque())
    shape = op.shape(index)
    if op.node.type == "Size":
        return Sizes(np.asarray(shape.factor.prod()), np.asarray(shape.power.sum()))
    return Sizes(np.asarray(op.rank(index), float), np.asarray(0)) if op.node.type == "Rank" else shape


class _Body:
    """A function that a node calls. It cannot exchange anything, so all of it must suit a rank's rows."""

    def __init__(self, graph: tf.Graph) -> None:
        self._inputs = [*map(ir.new_input, graph.inputs)]
        values = ir.copy_graph(graph, self._inputs)
        self._outputs = [values[x.name] for x in graph.outputs]
        changing = [op for op in graph.get_operations() if is_stateful(op) and not op.outputs]
        self._checked = [values[x.name] for op in changing if op.type != "Assert" for x in op.inputs]
        self._nodes = ir.ordered(x.node for x in (*self._outputs, *self._checked))
        self.exact = False
        """Whether the last call of `results` found each operation to take its inputs as they are."""

    def results(self, facts: Sequence[Fact]) -> list[Fact]:
        inner, self.exact = Propagation(dict(zip(self._inputs, facts, strict=True))), True
        for node in self._nodes:
            inner.visit(node)
            given = [*map(inner.fact, node.inputs)]
            taken = inner.operands.get(node, [Whole()] * len(given))
            converts = any(not is_whole(a) and a is not b for a, b in zip(given, taken, strict=True))
            splits = node in inner.operands and not all(map(is_whole, given))
            sums = any(isinstance(inner.fact(x), Partial) for x in node.outputs)
            if (
                converts
                or sums
                or "_gradient_op_type" in node.attributes
                or (splits and "Random" in node.type)
            ):
                self.exact = False
        self.exact &= all(is_whole(inner.fact(x)) for x in self._checked)
        return [*map(inner.fact, self._outputs)]


def _of_function(op: Operands) -> list[Fact]:
    bodies, facts = [*map(_Body, called_graphs(traced_operation(op.node)))], op.facts
    if op.node.type.endswith("If"):
        require(is_whole(facts[0]))
        facts = [*map(_either, *(body.results(facts[1:]) for body in bodies))]
    elif op.node.type.endswith("While"):
        facts = _of_loop(op, bodies[0])
        require(is_whole(bodies[1].results(facts)[0]))
    else:
        facts = bodies[0].results(facts)
    require(all(body.exact for body in bodies))
    return facts


def _of_loop(op: Operands, body: _Body) -> list[Fact]:
    """Goes through the body until no fact changes. An empty list takes that of its first item."""
    facts = op.facts
    for _ in facts:
        following = [
            new if x.dtype == tf.variant and (is_whole(old) or old == Opaque()) else _either(old, new)
            for x, old, new in zip(op.node.inputs, facts, body.results(facts), strict=True)
        ]
        if following == facts:
            return facts
        facts = following
    raise NoRule


def _either(one: Fact, other: Fact) -> Fact:
    """The fact of a tensor that may be either of two."""
    if one == other:
        return one
    if is_whole(one) and is_whole(other):
        return Whole()
    if isinstance(one, PerRow) and isinstance(other, PerRow) and one.axis == other.axis:
        return replace(one, each=math.nan)
    require(Opaque() in (one, other))
    return Opaque()
