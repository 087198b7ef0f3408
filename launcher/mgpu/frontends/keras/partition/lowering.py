"""From a traced step to a pure graph, in which a variable is a value that goes in and a value that comes out.

Any part of such a graph can run in any process, in any order that its inputs allow.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.compat.graphs import called_graphs, is_stateful, written_resources
from mgpu.compat.variables import handle_of
from mgpu.frontends.keras.capture import Capture, GradientCall
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition import noise
from mgpu.frontends.keras.partition.graph import Node, Origin, Value
from mgpu.frontends.keras.partition.rules import ELEMENTWISE

CROSS_ENTROPY = "SparseSoftmaxCrossEntropyWithLogits"
_KEEP_SHAPES = {*ELEMENTWISE, "Reshape", "ExpandDims", "Squeeze", "Sum", "Mean"}
_VARIABLE_OPERATIONS = ("ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


@dataclass(frozen=True)
class Slices:
    """A sparse gradient: a row of `values` for each of the `indices`."""

    values: Value
    indices: Value


Gradient = Value | Slices | None


@dataclass(frozen=True, eq=False)
class Derivative:
    """What a tape has made of one forward node: the gradients of its inputs, from those of its outputs."""

    forward: Node
    upstream: list[Gradient]
    results: list[Gradient]
    linear: bool
    """The results are known to be the true derivative times `upstream`. A custom gradient need not be."""


def _added_rows(table: tf.Tensor, indices: tf.Tensor, rows: tf.Tensor, subtract: bool) -> tf.Tensor:
    dense = tf.math.unsorted_segment_sum(rows, indices, table.shape[0])
    return table - dense if subtract else table + dense


def _gathered(table: tf.Tensor, indices: tf.Tensor, batch_dims: int) -> tf.Tensor:
    return tf.raw_ops.GatherV2(params=table, indices=indices, axis=batch_dims, batch_dims=batch_dims)


def _asserted(condition: Value, guard: tf.Operation, origin: Origin) -> Node:
    """An assertion without the tensors that it would print, which every step would have to collect."""
    texts = [op for op in called_graphs(guard)[1].get_operations() if op.type == "Const"]
    words = [op.get_attr("value").string_val for op in texts]
    message = ir.constant(b" ".join([guard.name.encode(), *(word for some in words for word in some)]))
    types = tf.compat.v1.AttrValue(list={"type": [tf.string.as_datatype_enum]})
    return ir.add_node("Assert", [condition, message], [], {"T": types}, origin)


def _only_assigns(op: tf.Operation) -> bool:
    """Whether both branches of a conditional can run, for a choice between their results."""
    if op.type == "If":
        inner = [inner for graph in called_graphs(op) for inner in graph.get_operations()]
        selectable = all(x.shape.is_fully_defined() and x.dtype != tf.variant for x in op.outputs)
        return selectable and all(map(_only_assigns, inner))
    return not is_stateful(op) or op.type in _VARIABLE_OPERATIONS or op.type.startswith("Resource")


class Step:
    """A script's step as a pure graph."""

    def __init__(self, capture: Capture) -> None:
        graph = capture.function.graph
        self.variables: dict[Value, tf.Variable] = {}
        """By its value before the step."""
        self.resources: dict[Value, tf.Tensor] = {}
        """The handles of tables and the like, which exist only in the script's process."""
        self.stateful: list[Node] = []
        """The nodes that have effects, or whose results vary by themselves, in order."""
        self._current: dict[Value, Value] = {}
        self._differentiated = {call.forward for call in capture.gradient_calls}
        self._stand_ins: dict[Value, Value] = {}
        self.batch = [ir.new_input(x) for x in graph.inputs[: len(graph.inputs) - len(graph.captures)]]
        known = {id(handle_of(variable)): variable for variable in graph.variables}
        captured = [self._captured(outer, known.get(id(outer))) for outer, _ in graph.captures]
        self._values = self._copy(graph, [*self.batch, *captured], _origins(capture))
        self.outputs = [self._values[x.name] for x in graph.outputs]
        self.written = {before: after for before, after in self._current.items() if after is not before}
        """The value after the step, by that before it."""
        self.derivatives = [*map(self._derivative, capture.gradient_calls)]
        self.gradients = [
            {self._values[source.name]: self._gradient(result) for source, result in tape.results}
            for tape in capture.tapes
        ]
        """For each time that the step asks a tape: the gradient of each source."""
        values = [*self._values.values(), *self.written.values()]
        self.nodes = ir.ordered([*self.stateful, *(x.node for x in values)])

    def _captured(self, tensor: tf.Tensor, variable: tf.Variable | None) -> Value:
        if tensor.dtype != tf.resource:
            return ir.constant(tensor.numpy())
        if variable is None:
            self.resources[value := ir.new_input(tensor)] = tensor
            return value
        value = ir.new_input(variable, variable.name.partition(":")[0])
        self.variables[value], self._current[value] = variable, value
        return value

    def _gradient(self, x: Any) -> Gradient:
        if isinstance(x, tf.IndexedSlices):
            return Slices(self._values[x.values.name], self._values[x.indices.name])
        return None if x is None else self._values[x.name]

    def _derivative(self, call: GradientCall) -> Derivative:
        forward = self._values[next(x for x in call.forward.outputs if x.dtype != tf.resource).name].node
        upstream, results = ([*map(self._gradient, tensors)] for tensors in (call.upstream, call.results))
        return Derivative(forward, upstream, results, call.linear)

    def _copy(self, graph: tf.Graph, inputs: list[Value], origins: Sequence[Origin]) -> dict[str, Value]:
        values = {x.name: value for x, value in zip(graph.inputs, inputs, strict=True)}
        done = set()

        def copy(op: tf.Operation, origin: Origin) -> None:
            if op not in done and op.type not in ("Placeholder", "NoOp"):
                done.add(op)
                for x in op.inputs:  # A loop's gradient gives the loop inputs that are younger than it.
                    copy(x.op, origin)
                outputs = self._lower(op, [values[x.name] for x in op.inputs], origin)
                values.update((x.name, value) for x, value in zip(op.outputs, outputs, strict=False))

        for op, origin in zip(graph.get_operations(), origins, strict=True):
            copy(op, origin)
        return values

    def _lower(self, op: tf.Operation, inputs: list[Value], origin: Origin) -> list[Value]:
        pairs = enumerate(zip(op.inputs, inputs, strict=True))
        handles = tuple(i for i, (x, value) in pairs if x.dtype == tf.resource and value in self.variables)
        if handles:
            return self._with_variables(op, inputs, handles, origin)
        if op.type == "If" and "AssertGuard" in op.name.rpartition("/")[2]:
            self.stateful.append(_asserted(inputs[0], op, origin))
            return [inputs[0]]
        if op.type == "IdentityN" and op not in self._differentiated:  # It would tie its inputs together.
            return inputs
        if (
            op.type == "Equal"
            and inputs[0] is inputs[1]
            and inputs[0].dtype == tf.bool
            and op.outputs[0].shape == []
        ):
            return [ir.constant(True, origin)]  # This is how `remat` makes its work wait for a gradient.
        if op.type in ("Shape", "Size", "ShapeN"):
            inputs = [self._stand_ins.get(x, x) for x in inputs]
        node = ir.from_operation(op, inputs, origin)
        if noise.is_stateful_draw(node):
            seed, draw = noise.stateless(node)
            self.stateful.append(seed)
            return [draw]
        self._add(node, op)
        self._note_stand_in(node)
        return node.outputs

    def _add(self, node: Node, op: tf.Operation) -> None:
        if is_stateful(op):
            self.stateful.append(node)

    def _note_stand_in(self, node: Node) -> None:
        """Keras asks for the shape of the tokens' losses, which is that of their targets.

        Taking it from the targets shows each token's weight in the loss before any logit is computed.
        """
        if node.type == CROSS_ENTROPY:
            stand_in = ir.apply(tf.cast, node.inputs[1], dtype=node.outputs[0].dtype, origin=node.origin)
            self._stand_ins[node.outputs[0]] = stand_in
        elif node.type in _KEEP_SHAPES and any(x in self._stand_ins for x in node.inputs):
            copy = ir.copy_node(node, [self._stand_ins.get(x, x) for x in node.inputs])
            self._stand_ins[node.outputs[0]] = copy.outputs[0]

    def _with_variables(
        self, op: tf.Operation, inputs: list[Value], handles: tuple[int, ...], origin: Origin
    ) -> list[Value]:
        variable, *others = inputs
        current = self._current.get(variable, variable)
        match op.type:
            case "Identity":
                return inputs
            case "ReadVariableOp":
                return [ir.apply(tf.identity, current, origin=origin)]
            case "VariableShape" if variable.shape.is_fully_defined():
                return [ir.constant(np.array(variable.shape, op.outputs[0].dtype.as_numpy_dtype), origin)]
            case "ResourceGather":
                rows = ir.apply(
                    _gathered, current, *others, batch_dims=op.get_attr("batch_dims"), origin=origin
                )
                return [rows]
            case "AssignVariableOp":
                self._current[variable] = others[0]
            case "AssignAddVariableOp" | "AssignSubVariableOp":
                combine = tf.add if op.type == "AssignAddVariableOp" else tf.subtract
                self._current[variable] = ir.apply(combine, current, *others, origin=origin)
            case "ResourceScatterAdd" | "ResourceScatterSub" if others[1].shape.rank != 0:
                subtract = op.type == "ResourceScatterSub"
                self._current[variable] = ir.apply(
                    _added_rows, current, *others, subtract=subtract, origin=origin
                )
            case "If" if written_resources(op) and _only_assigns(op):
                return self._both_branches(op, inputs, origin)
            case _:
                return self._with_temporaries(op, inputs, handles, origin)
        return []

    def _both_branches(self, op: tf.Operation, inputs: list[Value], origin: Origin) -> list[Value]:
        """Opens up a conditional update, as under loss scaling, so that it can be done on shards."""
        (condition, *arguments), before, ends = inputs, self._current, []
        for graph in called_graphs(op):
            self._current = dict(before)
            values = self._copy(graph, arguments, [origin] * len(graph.get_operations()))
            ends.append([*self._current.values(), *(values[x.name] for x in graph.outputs)])
        chosen = [
            one if one is other else ir.apply(tf.where, condition, one, other, origin=origin)
            for one, other in zip(*ends, strict=True)
        ]
        self._current = dict(zip(before, chosen, strict=False))
        return chosen[len(before) :]

    def _with_temporaries(
        self, op: tf.Operation, inputs: list[Value], handles: tuple[int, ...], origin: Origin
    ) -> list[Value]:
        node = ir.from_operation(
            op, [self._current[x] if i in handles else x for i, x in enumerate(inputs)], origin
        )
        outputs, changed = list(node.outputs), written_resources(op)
        node.handles, node.written = handles, tuple(i for i in handles if op.inputs[i].name in changed)
        for index in node.written:
            node.outputs.append(replace(inputs[index], node=node, index=len(node.outputs)))
            self._current[inputs[index]] = node.outputs[-1]
        if op.type == "While":  # A loop hands its variables on.
            outputs = [inputs[i] if i in handles else x for i, x in enumerate(outputs)]
        self._add(node, op)
        return outputs


def _origins(capture: Capture) -> list[Origin]:
    operations = capture.function.graph.get_operations()
    origins = [Origin(order, op.name, order) for order, op in enumerate(operations)]
    orders = {op: order for order, op in enumerate(operations)}
    for tape in capture.tapes:
        for order in tape.operations:
            origins[order] = replace(origins[order], position=None, backward=True)
    # A gradient function may itself ask a tape, as under `remat`. The outer call comes first.
    numbered = sorted(enumerate(capture.gradient_calls), key=lambda x: (x[1].operations.start, -x[0]))
    for number, call in numbered:
        position = origins[orders[call.forward]].position
        for order in call.operations:
            origins[order] = replace(origins[order], position=position, gradient_call=number)
    return origins
