"""Whole values for what follows the ranks' passes: the update, the metrics and the step's results.

Nothing waits for these during the passes. So each part of the batch just hands in what it has, which leaves
the planner free to use micro-batches.
"""

from collections.abc import Callable

import tensorflow as tf

from mgpu.engine.collectives import Combination
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition.facts import Partial, PerRow, Sizes, is_whole
from mgpu.frontends.keras.partition.graph import Node, Value
from mgpu.frontends.keras.partition.lowering import Step
from mgpu.frontends.keras.partition.placement import Placement
from mgpu.frontends.keras.partition.propagation import SHAPE_READERS
from mgpu.frontends.keras.partition.rows import RowSplit


class Collector:
    """Copies the nodes that it can run itself, and notes the `results` that it needs of the ranks."""

    def __init__(
        self, step: Step, split: RowSplit, placement: Placement, given: Callable[[Value], Value | None]
    ) -> None:
        """`given` supplies the values that come from elsewhere, and None for all others."""
        self._split, self._placement, self._given = split, placement, given
        self._values: dict[Value, Value] = {}
        self._copies: dict[Node, Node] = {}
        self.results: dict[Value, tuple[Value, Combination]] = {}
        """For each input that it has made: the value in the ranks' graph, and how its parts are joined."""
        self._near_weights = set(placement.held)
        for node in step.nodes:
            reads = any(
                x in placement.held or (x in self._near_weights and not x.is_scalar) for x in node.inputs
            )
            if reads and node not in placement.script_only:
                self._near_weights.update(x for x in node.outputs if is_whole(split.facts.fact(x)))

    def whole(self, x: Value) -> Value:
        if x not in self._values:
            self._values[x] = self._given(x) or self._result(x) or self.copy(x.node).outputs[x.index]
        return self._values[x]

    def copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = ir.copy_node(node, [self.whole(x) for x in node.inputs])
        return self._copies[node]

    def _result(self, x: Value) -> Value | None:
        split, node = self._split, x.node
        if x not in self._placement.from_weights or x.dtype == tf.variant:
            return None
        fact, operands = split.facts.fact(x), split.facts.operands.get(node)
        reads_a_part = operands and any(isinstance(operand, PerRow | Partial) for operand in operands)
        measures_a_part = reads_a_part and (node.type in SHAPE_READERS or is_whole(fact))
        if operands and isinstance(fact, PerRow):
            found = split.local(x), Combination("Rows", fact.axis)
        elif operands and isinstance(fact, Partial):
            found = split.local(x), Combination(fact.reduction)
        elif measures_a_part and isinstance(fact, Sizes) and not is_whole(fact):
            found = split.local(x), Combination("Sizes", grows=fact.grows)
        elif measures_a_part or x in self._near_weights or x in split.wholes:
            found = split.whole(x), Combination("Whole")
        else:
            return None
        self.results[value := ir.new_input(x)] = found
        return value
