"""Turning a part of the partitioner's graph back into TensorFlow's, for a process to run."""

from collections.abc import Sequence

import tensorflow as tf

from mgpu.compat.graphs import ANONYMOUS_VARIABLE, called_functions
from mgpu.compat.tensorflow import AttrValue
from mgpu.engine.subgraphs import EXTERNAL, SHAPE_OPERATIONS, SerializedGraph
from mgpu.frontends.keras.partition.graph import Node, Origin, Value, add_node, ordered


def _types(values: Sequence[Value | tf.TensorSpec]) -> AttrValue:
    return AttrValue(list=AttrValue.ListValue(type=[x.dtype.as_datatype_enum for x in values]))


def external(
    task: str, inputs: Sequence[Value], specs: Sequence[Value | tf.TensorSpec], origin: Origin | None = None
) -> Node:
    """A node that the graph's runner carries out in Python, such as a collective."""
    attributes = {"token": AttrValue(s=task.encode()), "Tin": _types(inputs), "Tout": _types(specs)}
    return add_node(EXTERNAL, inputs, specs, attributes, origin)


def assignment(handle: Value, value: Value, after: Sequence[Node]) -> Node:
    node = add_node("AssignVariableOp", [handle, value], [], {"dtype": _dtype(value)})
    node.after = list(after)
    return node


def reading(handle: Value, like: Value) -> Value:
    return add_node("ReadVariableOp", [handle], [like], {"dtype": _dtype(like)}).outputs[0]


def token(effects: Sequence[Node]) -> Value:
    """A value that exists only once the effects have happened."""
    attributes = {"dtype": AttrValue(type=tf.bool.as_datatype_enum)}
    attributes["value"] = AttrValue(tensor=tf.make_tensor_proto(True))
    node = add_node("Const", [], [tf.TensorSpec([], tf.bool)], attributes)
    node.after = list(effects)
    return node.outputs[0]


def _dtype(x: Value) -> AttrValue:
    return AttrValue(type=x.dtype.as_datatype_enum)


class _Writer:
    """Names nodes by their number, so that graphs which compute the same are equal."""

    def __init__(self, with_shapes: bool) -> None:
        self.definition = tf.compat.v1.GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
        self.tensors: dict[Value, str] = {}
        self._names: dict[Node, str] = {}
        self._with_shapes = with_shapes

    def _add(self, kind: str, inputs: Sequence[str], **attributes: AttrValue) -> str:
        name = f"n{len(self.definition.node)}"
        self.definition.node.add(name=name, op=kind, input=inputs, attr=attributes)
        return name

    def add_input(self, x: Value) -> None:
        shape = AttrValue(shape=x.shape.as_proto())
        self.tensors[x] = self._add("Placeholder", [], dtype=_dtype(x), shape=shape) + ":0"

    def leaving(self, x: Value) -> str:
        """Under XLA, a shape that leaves a program directly is taken to be meant for the next."""
        if x.node.type not in SHAPE_OPERATIONS:
            return self.tensors[x]
        return self._add("Identity", [self.tensors[x]], T=_dtype(x)) + ":0"

    def _temporary_variable(self, x: Value) -> str:
        shape, name = AttrValue(shape=x.shape.as_proto()), AttrValue(s=ANONYMOUS_VARIABLE.encode())
        handle = self._add("VarHandleOp", [], dtype=_dtype(x), shape=shape, shared_name=name)
        assigned = self._add("AssignVariableOp", [handle, self.tensors[x]], dtype=_dtype(x))
        return self._add("Identity", [handle, f"^{assigned}"], T=AttrValue(type=tf.resource.as_datatype_enum))

    def add_node(self, node: Node) -> None:
        inputs = [self.leaving(x) if node.type == EXTERNAL else self.tensors[x] for x in node.inputs]
        for index in node.handles:
            inputs[index] = self._temporary_variable(node.inputs[index])
        own = node.outputs[: len(node.outputs) - len(node.written)]
        attributes = {name: x for name, x in node.attributes.items() if name != "_output_shapes"}
        if self._with_shapes and own:
            shapes = AttrValue.ListValue(shape=[x.shape.as_proto() for x in own])
            attributes["_output_shapes"] = AttrValue(list=shapes)
        controls = [f"^{self._names[other]}" for other in node.after]
        name = self._names[node] = self._add(node.type, [*inputs, *controls], **attributes)
        for x in own:
            self.tensors.setdefault(x, f"{name}:{x.index}")
        for index, x in zip(node.written, node.outputs[len(own) :], strict=True):
            self.tensors[x] = self._add("ReadVariableOp", [inputs[index], f"^{name}"], dtype=_dtype(x)) + ":0"


def export(
    inputs: Sequence[Sequence[Value]], outputs: Sequence[Sequence[Value | None]], with_shapes: bool = True
) -> SerializedGraph:
    """All that the outputs need, from the inputs on. Both come in groups, which the result keeps."""
    writer, given = _Writer(with_shapes), [x for group in inputs for x in group]
    for x in given:
        writer.add_input(x)
    wanted = [x.node for group in outputs for x in group if x is not None and x not in writer.tensors]
    for node in ordered(wanted, given):
        writer.add_node(node)
    writer.definition.library.function.extend(called_functions(writer.definition.node))
    names: list[list[str | None]] = [[writer.tensors[x] for x in group] for group in inputs]
    names += [[None if x is None else writer.leaving(x) for x in group] for group in outputs]
    return SerializedGraph(writer.definition.SerializeToString(deterministic=True), names)
