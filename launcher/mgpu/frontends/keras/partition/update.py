"""Dividing the script's own update among the ranks that own parts of each weight.

The update is whatever the traced step does with its gradients. Its operations on tensors of one weight's
shape become functions of that weight, which run on flat pieces as long as they treat each element alone. The
rest, such as a schedule or the factor for clipping, is one small graph that every rank runs.
"""

from contextlib import suppress

import numpy as np
import tensorflow as tf

from mgpu.engine.collectives import Combination
from mgpu.engine.traced_rule import GRADIENT, OF_WEIGHT, TracedUpdate, WeightFunction
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition.export import export, external
from mgpu.frontends.keras.partition.facts import NoRule, Sizes, is_whole, require
from mgpu.frontends.keras.partition.graph import Node, Value
from mgpu.frontends.keras.partition.lowering import Slices, Step
from mgpu.frontends.keras.partition.placement import Placement
from mgpu.frontends.keras.partition.results import Collector
from mgpu.frontends.keras.partition.rows import RowSplit, reduced
from mgpu.frontends.keras.partition.rules import ELEMENTWISE
from mgpu.run.checkpoints import WEIGHTS

_REDUCTIONS = {"Sum": "Sum", "L2Loss": "Sum", "Max": "Max", "Min": "Min", "All": "All", "Any": "Any"}
_RESHAPES = ("Reshape", "EnsureShape", "Identity")


def after_gradients(step: Step) -> set[Value]:
    """All values that are computed from the gradients which the tape has given."""
    gradients = [d for tape in step.gradients for d in tape.values() if d]
    found = [x for d in gradients for x in ((d.values, d.indices) if isinstance(d, Slices) else (d,))]
    later = ir.descendants((node for node in step.nodes if not node.origin.backward), found)
    return later.difference(found)


def find_slots(step: Step) -> dict[Value, list[Value]]:
    """For each trained weight, the variables that follow it element by element, such as Adam's moments."""
    (gradients,) = step.gradients
    owners = {d.values if isinstance(d, Slices) else d: weight for weight, d in gradients.items()}
    owners |= {weight: weight for weight in gradients}
    slots: dict[Value, list[Value]] = {weight: [] for weight in gradients}
    for variable, value in step.written.items():
        met, seen, pending = set(), set(), [value]
        while pending and variable not in slots:
            if (x := pending.pop()) in owners:
                met.add(owners[x])
            elif x not in seen and not x.node.origin.backward and x.node.type not in (*_REDUCTIONS, "Mean"):
                seen.add(x)
                pending += x.node.inputs
        if len(met) == 1 and (weight := met.pop()).shape == variable.shape and variable.dtype == weight.dtype:
            slots[weight].append(variable)
    return slots


def slot_kind(index: int) -> str:
    return f"slot {index}"


def _uniform(x: Value) -> Value | None:
    """The one number that fills it, if the graph shows that there is one."""
    source = ir.source_of(x)
    if x.is_scalar or source.node.type == "Fill":
        return x if x.is_scalar else source.node.inputs[1]
    numbers = source.constant() if source.node.type == "Const" else None
    return ir.constant(numbers.flat[0]) if numbers is not None and len(np.unique(numbers)) == 1 else None


def _piece_of(x: Value) -> Value:
    return ir.new_input(tf.TensorSpec([None], x.dtype))


def _unflattened(flat: tf.Tensor, shape: tuple[int, ...], transposed: bool) -> tf.Tensor:
    return tf.transpose(tf.reshape(flat, shape[::-1])) if transposed else tf.reshape(flat, shape)


def _flattened(x: tf.Tensor, transposed: bool) -> tf.Tensor:
    return _copied(tf.reshape(tf.transpose(x) if transposed else x, [-1]))


def _copied(x: tf.Tensor) -> tf.Tensor:
    """A variable would share the memory of a weight or gradient that it is given, and change with that."""
    return x + 0


class ShardedUpdate:
    """Builds a `TracedUpdate`. Ask for all `outputs` first."""

    def __init__(
        self,
        step: Step,
        split: RowSplit,
        placement: Placement,
        slots: dict[Value, list[Value]],
        paths: dict[Value, str],
        transposed: set[Value],
    ) -> None:
        self._step, self._split, self._placement = step, split, placement
        self._paths, self._transposed, self._later = paths, transposed, after_gradients(step)
        self._kinds: dict[Value, str] = {}
        self._owners: dict[Value, Value] = {}
        """The weight to whose function a value belongs."""
        self._sparse: dict[Value, Value] = {}
        for weight, gradient in step.gradients[0].items():
            if isinstance(gradient, Slices):
                self._sparse[gradient.values] = weight
            stored = {weight: WEIGHTS} | {slot: slot_kind(i) for i, slot in enumerate(slots[weight])}
            if isinstance(gradient, Value) and gradient not in self._kinds:
                stored[gradient] = GRADIENT
            self._kinds |= stored
            self._owners |= dict.fromkeys(stored, weight)
        for node in step.nodes:
            if node.outputs and node.outputs[0] not in self._kinds and self._is_inside(node.outputs[0]):
                self._assign(node)
        self.collector = Collector(step, split, placement, self._given)
        self.supplied: dict[Value, Value] = {}
        """For each input: the step's value, which the script's process computes."""
        self._reductions: list[WeightFunction] = []
        self._assignments = [self._assignment(weight, [weight, *own]) for weight, own in slots.items()]

    def _is_inside(self, x: Value) -> bool:
        return x in self._later or (x not in self._placement.from_batch and x.node.type != "Input")

    def _assign(self, node: Node) -> None:
        owners = {self._owners[x] for x in node.inputs if x in self._owners}
        sparse = [self._sparse[x] for x in node.inputs if x in self._sparse and not x.is_scalar]
        if node.type == "UnsortedSegmentSum" and sparse and self._densifies(node, sparse[0]):
            owners = owners or {sparse[0]}
        if len(owners) == 1 and not self._leaves_its_weight(node) and node not in self._placement.script_only:
            self._owners |= dict.fromkeys(node.outputs, owners.pop())
        elif sparse:
            self._sparse |= dict.fromkeys(node.outputs, sparse[0])

    def _densifies(self, node: Node, weight: Value) -> bool:
        rows = self._split.facts.fact(node.inputs[2])
        count = rows.factor if isinstance(rows, Sizes) and is_whole(rows) else node.outputs[0].shape[0]
        return bool(count == weight.shape[0]) and node.outputs[0].shape[1:] == weight.shape[1:]

    def _leaves_its_weight(self, node: Node) -> bool:
        """Whether it sums up a tensor of a weight's, or picks the rows that a sparse gradient has."""
        if not node.inputs or node.inputs[0] not in self._owners:
            return False
        if node.type == "GatherV2":
            return node.inputs[1] not in self._owners and node.inputs[2].constant() == 0
        return node.type in _REDUCTIONS and node.outputs[0].is_scalar

    def _given(self, x: Value) -> Value | None:
        node, placement = x.node, self._placement
        if x in self._owners or (self._is_inside(x) and self._leaves_its_weight(node)):
            return self._reduction(x)
        if x not in placement.from_weights and (not self._is_inside(x) or node in placement.script_only):
            self.supplied[value := ir.new_input(x)] = x
            return value
        if not self._is_inside(x):
            return None
        if node in placement.script_only:
            return self._split.callback(node, self.collector.whole).outputs[x.index]
        return self.collector.copy(node).outputs[x.index]

    def _reduction(self, x: Value) -> Value:
        weight = self._owners.get(x) or self._owners[x.node.inputs[0]]
        function, arguments = self._function(weight, [x], [])
        task = f"{OF_WEIGHT} {len(self._reductions)}"
        self._reductions.append(function)
        if not x.is_scalar:
            return external(task, arguments, [x], x.node.origin).outputs[0]
        number = external(task, arguments, [tf.TensorSpec(None, x.dtype)], x.node.origin).outputs[0]
        return ir.apply(_with_shape, number, shape=tuple(x.shape))

    def _assignment(self, weight: Value, variables: list[Value]) -> tuple[WeightFunction, list[Value]]:
        written = [x for x in variables if x in self._step.written]
        return self._function(
            weight, [self._step.written[x] for x in written], [self._kinds[x] for x in written]
        )

    def _function(
        self, weight: Value, targets: list[Value], writes: list[str]
    ) -> tuple[WeightFunction, list[Value]]:
        """With its arguments in the graph that every rank runs."""
        with suppress(NoRule):
            return self._on_pieces(weight, targets, writes)
        state: dict[str, Value] = {}
        arguments: dict[Value, Value] = {}
        options = {"transposed": weight in self._transposed}
        copies: dict[Value, Value] = {}

        def build(x: Value) -> Value:
            if x in copies:
                return copies[x]
            if self._owners.get(x) is not weight and (writes or x not in targets):
                copies[x] = arguments[x] = ir.new_input(x)
            elif x in self._kinds:
                state[self._kinds[x]] = flat = _piece_of(x)
                copies[x] = ir.apply(_unflattened, flat, shape=tuple(weight.shape), **options)
            else:
                copy = ir.copy_node(x.node, [build(y) for y in x.node.inputs])
                copies.update(zip(x.node.outputs, copy.outputs, strict=True))
            return copies[x]

        outputs = [ir.apply(_flattened, build(x), **options) if writes else build(x) for x in targets]
        graph = export([[*state.values(), *arguments.values()]], [outputs])
        function = WeightFunction(
            self._paths[weight], graph, [*state], 0, writes, Combination("Whole"), whole=True
        )
        return function, [self.collector.whole(x) for x in arguments]

    def _on_pieces(
        self, weight: Value, targets: list[Value], writes: list[str]
    ) -> tuple[WeightFunction, list[Value]]:
        state: dict[str, Value] = {}
        scattered: dict[Node, Value] = {}
        numbers: dict[Value, Value] = {}
        copies: dict[Value, Value] = {}

        def build(x: Value) -> Value:
            node = x.node
            if x in copies:
                return copies[x]
            if self._owners.get(x) is not weight:
                if not (number := _uniform(x)) or number in self._owners:
                    raise NoRule
                copies[x] = numbers.setdefault(number, ir.new_input(tf.TensorSpec([], x.dtype)))
            elif x in self._kinds:
                copies[x] = state[self._kinds[x]] = _piece_of(x)
            elif node.type == "UnsortedSegmentSum" and self._owners.keys().isdisjoint(node.inputs):
                copies[x] = scattered[node] = _piece_of(x)
            elif node.type in _RESHAPES:
                copies[x] = build(node.inputs[0])
            else:
                require(node.type in ELEMENTWISE and node.type not in ("BiasAdd", "Bitcast"))
                require(all(y.shape.is_compatible_with(x.shape) for y in node.inputs if y in self._owners))
                require(x.shape.num_elements() in (None, weight.shape.num_elements()))
                copies[x] = ir.copy_node(node, [build(y) for y in node.inputs]).outputs[0]
                copies[x].shape = tf.TensorShape([None])
            return copies[x]

        combination, indices = Combination("Sum"), []
        if writes or not targets:
            outputs = [
                ir.apply(_copied, x) if x in state.values() else x for x in [build(x) for x in targets]
            ]
        else:
            node = targets[0].node
            require(targets[0] not in self._owners)
            outputs = [build(node.inputs[0])]
            if node.type == "GatherV2":
                require(
                    node.inputs[0].shape.is_compatible_with(weight.shape) and weight not in self._transposed
                )
                indices = [self.collector.whole(node.inputs[1])]
            elif node.type == "L2Loss":
                outputs = [ir.apply(tf.nn.l2_loss, *outputs)]
            else:
                combination = Combination(node.type)
                outputs = [ir.apply(reduced, *outputs, reduction=node.type)]
        graph = export(
            [[*state.values(), *scattered.values(), *numbers.values()]], [outputs], with_shapes=False
        )
        slices = [self.collector.whole(x) for node in scattered for x in node.inputs[:2]]
        scalars = [ir.apply(_with_shape, self.collector.whole(x), shape=()) for x in numbers]
        function = WeightFunction(
            self._paths[weight],
            graph,
            [*state],
            len(scattered),
            writes,
            combination,
            picks_rows=bool(indices),
        )
        return function, [*slices, *scalars, *indices]

    def finish(self, outputs: list[Value]) -> TracedUpdate:
        """`outputs` are values of the `collector`'s. The graph takes its results, then what is `supplied`."""
        assignments = [pair for pair in self._assignments if pair[0].writes]
        inputs = [[*self.collector.results, *self.supplied]]
        graph = export(inputs, [outputs, *(arguments for _, arguments in assignments)])
        slots = {self._paths[weight]: list[str]() for weight in self._step.gradients[0]}
        for x, kind in self._kinds.items():
            if kind not in (WEIGHTS, GRADIENT):
                slots[self._paths[self._owners[x]]].append(kind)
        return TracedUpdate(graph, self._reductions, [function for function, _ in assignments], slots)


def _with_shape(x: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    return x if x.shape.rank == len(shape) else tf.reshape(x, shape)
