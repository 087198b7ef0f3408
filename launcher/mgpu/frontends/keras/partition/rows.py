"""Rewriting a step for one rank's rows.

Every value of the step has a whole form, which is what the script's own step computes. Its fact may give it a
local form too. Each form is built when it is first asked for, so the ranks exchange only what they must.
"""

from collections.abc import Callable

import tensorflow as tf

from mgpu.engine.collectives import CALLBACK, GATHER_ROWS, STACK, SUM
from mgpu.engine.graph_chain import FIRST_ROW, ROW_COUNTS, SHARE
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition import noise
from mgpu.frontends.keras.partition.duality import StepFacts
from mgpu.frontends.keras.partition.export import external
from mgpu.frontends.keras.partition.facts import Fact, Partial, PerRow, Sizes, Whole, is_whole
from mgpu.frontends.keras.partition.graph import Node, Value
from mgpu.frontends.keras.partition.placement import Placement
from mgpu.frontends.keras.partition.propagation import SHAPE_READERS

_PASSING = ("Identity", "IdentityN", "StopGradient", "PreventGradient")
_REDUCTIONS = {"Sum": "sum", "Max": "max", "Min": "min", "All": "all", "Any": "any"}


def reduced(parts: tf.Tensor, reduction: str) -> tf.Tensor:
    return getattr(tf, f"reduce_{_REDUCTIONS[reduction]}")(parts, 0)


def _weighted(x: tf.Tensor, share: tf.Tensor, by_presence: bool) -> tf.Tensor:
    if by_presence:
        return x * tf.cast(share > 0, x.dtype)
    return (
        tf.cast(tf.cast(x, tf.float32) * share, x.dtype) if x.dtype.size < 4 else x * tf.cast(share, x.dtype)
    )


def _own_rows(x: tf.Tensor, first: tf.Tensor, counts: tf.Tensor, axis: int) -> tf.Tensor:
    each = tf.shape(x)[axis] // counts[1]
    return tf.gather(x, tf.range(counts[0] * each) + tf.cast(first, tf.int32) * each, axis=axis)


def _for_all_rows(sizes: tf.Tensor, counts: tf.Tensor, grows: tuple[bool, ...]) -> tf.Tensor:
    own, rows = tf.unstack(tf.cast(counts, sizes.dtype))
    return tf.where(tf.reshape(grows, sizes.shape), sizes // own * rows, sizes)


def _flat(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(
        tf.cast(x, tf.float32), [-1 if x.shape.num_elements() is None else x.shape.num_elements()]
    )


def _shaped_like(flat: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(flat, tf.shape(like)), like.dtype)


def _drawn(*inputs: tf.Tensor, kind: str, dtype: tf.DType) -> tf.Tensor:
    shape, key, counter, *place = inputs
    first, rows = (place[0], place[1][0]) if place else (tf.zeros([], tf.int64), 1)
    return noise.draw(shape, key, counter, first, rows, kind, dtype)


class RowSplit:
    """The graph that the ranks run. What it needs from the script's process becomes its `fields`."""

    def __init__(self, facts: StepFacts, placement: Placement, weight: Callable[[Value], Value]) -> None:
        """`weight` gives the value of a variable that the ranks hold."""
        self.facts, self._placement, self._weight = facts, placement, weight
        self.first = ir.new_input(tf.TensorSpec([], tf.int64), FIRST_ROW)
        self.counts = ir.new_input(tf.TensorSpec([2], tf.int32), ROW_COUNTS)
        self.share = ir.new_input(tf.TensorSpec([]), SHARE)
        self.fields: dict[Value, tuple[Value, bool]] = {}
        """For each input: the step's value that it holds, and whether only the rank's rows of that."""
        self.callbacks: list[Node] = []
        """The nodes that the script's process runs in the middle of a step."""
        self.locals: dict[Value, Value] = {}
        self.wholes: dict[Value, Value] = {}

    def form(self, x: Value, wanted: Fact) -> Value:
        fact = self.facts.fact(x)
        if isinstance(wanted, Whole):
            return self.whole(x)
        if isinstance(wanted, PerRow) and not (isinstance(fact, PerRow) and fact.axis == wanted.axis):
            return ir.apply(_own_rows, self.whole(x), self.first, self.counts, axis=wanted.axis)
        if isinstance(wanted, Partial) and fact != wanted:
            return ir.apply(_weighted, self.whole(x), self.share, by_presence=False)
        return self.local(x)

    def local(self, x: Value) -> Value:
        if x not in self.locals:
            fact = self.facts.fact(x)
            if x in self.facts.dealt:
                self.locals[x] = self.field(x, by_rows=True)
            elif x.node in self.facts.operands:
                self._run_locally(x)
            elif isinstance(fact, PerRow):
                self.locals[x] = ir.apply(_own_rows, self.whole(x), self.first, self.counts, axis=fact.axis)
            else:
                self.locals[x] = self.whole(x)
        return self.locals[x]

    def _run_locally(self, x: Value) -> None:
        node, facts = x.node, self.facts
        if node.type in _PASSING:
            self.locals[x] = self._operand(node, x.index)
            return
        inputs = [self._operand(node, index) for index in range(len(node.inputs))]
        if noise.is_draw(node):
            self.locals[x] = self._draw(node, *inputs[:3], self.first, self.counts)
            return
        for before, after in zip(node.outputs, ir.copy_node(node, inputs).outputs, strict=True):
            starts_a_sum = facts.fact(before) == Partial() and Partial() not in facts.operands[node]
            densifies = node.type == "UnsortedSegmentSum" and node.inputs[0] in facts.vanishing
            if starts_a_sum and not (before in facts.vanishing or densifies):
                after = ir.apply(_weighted, after, self.share, by_presence=node.type != "Mean")
            self.locals.setdefault(before, after)

    def _operand(self, node: Node, index: int) -> Value:
        x, wanted = node.inputs[index], self.facts.operands[node][index]
        forward = self.facts.upstream.get(node, {}).get(x)
        return self.upstream(x, wanted, forward) if forward else self.form(x, wanted)

    def upstream(self, x: Value, wanted: Fact, forward: Node) -> Value:
        """The gradient of one of `forward`'s outputs. It is zero on a rank without rows."""
        value = self.form(x, wanted)
        if isinstance(wanted, Partial) or x.dtype == tf.variant:
            return value
        if isinstance(wanted, Whole):  # It is the gradient of a sum, whose part was weighted in the same way.
            return ir.apply(_weighted, value, self.share, by_presence=forward.type != "Mean")
        if x in self.facts.vanishing and isinstance(self.facts.fact(x), PerRow):
            return value
        return ir.apply(_weighted, value, self.share, by_presence=True)

    @staticmethod
    def _draw(node: Node, *inputs: Value) -> Value:
        numbers = ir.apply(_drawn, *inputs, kind=node.type, dtype=node.outputs[0].dtype, origin=node.origin)
        numbers.shape = node.outputs[0].shape
        return numbers

    def field(self, x: Value, by_rows: bool = False) -> Value:
        value = ir.new_input(x, f"field {len(self.fields)}")
        self.fields[value] = x, by_rows
        return value

    def whole(self, x: Value) -> Value:
        if x not in self.wholes:
            self.wholes[x] = self._whole(x)
        return self.wholes[x]

    def _whole(self, x: Value) -> Value:
        node, fact, placement = x.node, self.facts.fact(x), self._placement
        is_local = node in self.facts.operands and x.dtype != tf.variant
        if x in placement.held:
            return self._weight(x)
        if node in self.facts.operands and is_whole(fact):
            return self.local(x)
        if x not in placement.from_weights and x.dtype != tf.variant:
            reads_rows = any(isinstance(self.facts.fact(y), PerRow | Partial) for y in node.inputs)
            if node.type == "Input" or node in placement.script_only or reads_rows:
                return self.field(x)
        if node.type in _PASSING:
            return self.whole(node.inputs[x.index])
        if is_local and (collected := self._collected(x, fact)):
            return collected
        if noise.is_draw(node):
            return self._draw(node, *[self.whole(y) for y in node.inputs[:3]])
        if node in placement.script_only:
            copy = self.callback(node, self.whole)
        else:
            copy = ir.copy_node(node, [self.whole(y) for y in node.inputs])
        for before, after in zip(node.outputs, copy.outputs, strict=True):
            self.wholes.setdefault(before, after)
        return copy.outputs[x.index]

    def callback(self, node: Node, whole: Callable[[Value], Value]) -> Node:
        """A node that has the script's process run this one, on inputs from `whole`."""
        inputs = [whole(x) for x in node.inputs if x.dtype != tf.resource]
        if node not in self.callbacks:
            self.callbacks.append(node)
        return external(f"{CALLBACK} {self.callbacks.index(node)}", inputs, node.outputs, node.origin)

    def _collected(self, x: Value, fact: Fact) -> Value | None:
        """The whole value from the ranks' local ones, where its fact tells how."""
        if isinstance(fact, Sizes) and x.node.type in SHAPE_READERS:
            return ir.apply(_for_all_rows, self.local(x), self.counts, grows=fact.grows)
        if isinstance(fact, PerRow):
            return external(f"{GATHER_ROWS} {fact.axis}", [self.local(x), self.counts], [x]).outputs[0]
        if not isinstance(fact, Partial):
            return None
        part = self.local(x)
        if fact.reduction == "Sum" and x.dtype.is_floating and x.dtype.size <= 4:
            flat = ir.apply(_flat, part)
            return ir.apply(_shaped_like, external(SUM, [flat], [flat]).outputs[0], part)
        stacked = tf.TensorSpec(tf.TensorShape([None]).concatenate(x.shape), x.dtype)
        return ir.apply(reduced, external(STACK, [part], [stacked]).outputs[0], reduction=fact.reduction)
