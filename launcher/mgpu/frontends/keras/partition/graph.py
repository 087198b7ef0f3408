"""The partitioner's own form of a graph: pure operations on values, which are cheap to read and to copy."""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.compat.graphs import attribute_value

_serial = itertools.count()


@dataclass(frozen=True)
class Origin:
    """Where a node stands in the script's step."""

    order: int = 0
    name: str = ""
    position: int | None = None
    """The order of the forward operation that it is, or that it differentiates. Added nodes have none."""
    backward: bool = False
    """Whether a gradient tape made it."""
    gradient_call: int | None = None
    """The number of the gradient function's call that made it."""


@dataclass(eq=False, repr=False)
class Value:
    """One output of a node."""

    node: "Node"
    index: int
    dtype: tf.DType
    shape: tf.TensorShape
    traced: tf.Tensor | None = None
    """The tensor that it stands for."""

    @property
    def spec(self) -> tf.TensorSpec:
        return tf.TensorSpec(self.shape, self.dtype)

    @property
    def is_scalar(self) -> bool:
        return self.shape.num_elements() == 1

    def constant(self, partial: bool = False) -> np.ndarray | None:
        """Its value, if the graph shows it."""
        if self.node.type == "Const":
            return tf.make_ndarray(self.node.attributes["value"].tensor)
        return None if self.traced is None else tf.get_static_value(self.traced, partial)


@dataclass(eq=False, repr=False)
class Node:
    """An operation of TensorFlow's, or an `Input`."""

    type: str
    inputs: list[Value]
    attributes: dict[str, Any]
    origin: Origin
    outputs: list[Value] = field(default_factory=list)
    after: list["Node"] = field(default_factory=list)
    """What must run before it, besides its inputs."""
    handles: tuple[int, ...] = ()
    """The inputs that the operation wants as variables. It gets temporary ones with those values."""
    written: tuple[int, ...] = ()
    """Those of them that it may change. Their new values are its last outputs."""
    serial: int = field(default_factory=_serial.__next__)

    def attribute(self, name: str) -> Any:
        return attribute_value(self.attributes[name])

    def become_identity(self, x: Value) -> None:
        """From now on its users get `x`."""
        self.type, self.inputs = "Identity", [x]
        self.attributes = {"T": tf.compat.v1.AttrValue(type=x.dtype.as_datatype_enum)}


def add_node(
    kind: str,
    inputs: Sequence[Value],
    specs: Sequence[Any],
    attributes: dict[str, Any] | None = None,
    origin: Origin | None = None,
) -> Node:
    """`specs` are anything with a shape and a type. Without an `origin`, it follows its inputs."""
    node = Node(kind, list(inputs), attributes or {}, origin or _following(inputs))
    node.outputs = [Value(node, index, spec.dtype, spec.shape) for index, spec in enumerate(specs)]
    return node


def _following(inputs: Sequence[Value]) -> Origin:
    origins = [x.node.origin for x in inputs]
    order = max((origin.order for origin in origins), default=0)
    return Origin(order, backward=any(origin.backward for origin in origins))


def new_input(spec: Any, name: str = "") -> Value:
    return add_node("Input", [], [spec], origin=Origin(name=name)).outputs[0]


def copy_node(node: Node, inputs: Sequence[Value]) -> Node:
    copy = replace(node, inputs=list(inputs), after=[], serial=next(_serial))
    copy.outputs = [replace(x, node=copy) for x in node.outputs]
    return copy


def from_operation(op: tf.Operation, inputs: Sequence[Value], origin: Origin | None) -> Node:
    attributes = dict(op.node_def.attr)
    attributes.pop("_class", None)  # It asks for the device of a node that may be left out.
    node = add_node(op.type, inputs, op.outputs, attributes, origin)
    for value, tensor in zip(node.outputs, op.outputs, strict=True):
        value.traced = tensor
    return node


def copy_graph(graph: tf.Graph, inputs: Sequence[Value], origin: Origin | None = None) -> dict[str, Value]:
    """The values of all of a function's tensors by name, with these for its inputs."""
    values = {x.name: value for x, value in zip(graph.inputs, inputs, strict=True)}

    def value(x: tf.Tensor) -> Value:
        if x.name not in values:
            node = from_operation(x.op, [value(y) for y in x.op.inputs], origin)
            values.update((y.name, own) for y, own in zip(x.op.outputs, node.outputs, strict=True))
        return values[x.name]

    for x in (x for op in graph.get_operations() for x in op.outputs):
        value(x)
    return values


@functools.lru_cache(4096)
def _traced(function: Callable[..., Any], specs: tuple[tf.TensorSpec, ...], options: Any) -> tf.Graph:
    return tf.compat.v1.wrap_function(functools.partial(function, **dict(options)), specs).graph


def apply_all(
    function: Callable[..., Any], *inputs: Value, origin: Origin | None = None, **options: Any
) -> list[Value]:
    """Adds the operations of a module-level function of tensors. Its `options` must be hashable."""
    graph = _traced(function, tuple(x.spec for x in inputs), tuple(options.items()))
    values = copy_graph(graph, inputs, origin or _following(inputs))
    return [values[x.name] for x in graph.outputs]


def apply(function: Callable[..., Any], *inputs: Value, **options: Any) -> Value:
    """`apply_all`, for a function with one result."""
    return apply_all(function, *inputs, **options)[0]


def constant(value: Any, origin: Origin | None = None) -> Value:
    array = np.asarray(value)
    dtype = tf.as_dtype(array.dtype)
    attributes = {
        "dtype": tf.compat.v1.AttrValue(type=dtype.as_datatype_enum),
        "value": tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(array)),
    }
    return add_node("Const", [], [tf.TensorSpec(array.shape, dtype)], attributes, origin).outputs[0]


def ordered(roots: Iterable[Node], stop: Iterable[Value] = ()) -> list[Node]:
    """The roots and all that they need, without going past `stop`, as near to the step's order as can be."""
    stop, pending = set(stop), list(roots)
    waiting: dict[Node, int] = {}
    users: dict[Node, list[Node]] = defaultdict(list)
    while pending:
        if (node := pending.pop()) not in waiting:
            needed = {x.node for x in node.inputs if x not in stop}.union(node.after)
            waiting[node] = len(needed)
            for other in needed:
                users[other].append(node)
            pending += needed
    ready = sorted((node.origin.order, node.serial, node) for node, count in waiting.items() if not count)
    nodes = []
    while ready:
        nodes.append(heapq.heappop(ready)[2])
        for user in users[nodes[-1]]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (user.origin.order, user.serial, user))
    return nodes


def descendants(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    """The sources, and all values of the ordered `nodes` that depend on them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def source_of(x: Value, through: Sequence[str] = ("Identity",)) -> Value:
    """The value from which `x` comes by way of operations of these types only."""
    while x.node.type in through:
        x = x.node.inputs[0]
    return x
