"""Traced graphs as data, so that ranks which never see the script can run its computation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from mgpu.engine.backward_split import BlockGraph, Tensors
from mgpu.layers.tracing import ancestors


class Unsplittable(Exception):
    """The message says what stands in the way, as a clause."""


def leaves(structure: Any) -> list[Any]:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if x is not None]


def like(structure: Any, values: Iterable[Any]) -> Any:
    """The inverse of `leaves`."""
    given = iter(values)
    flat = [x if x is None else next(given) for x in tf.nest.flatten(structure, expand_composites=True)]
    return tf.nest.pack_sequence_as(structure, flat, expand_composites=True)


def outline_of(structure: Any) -> str:
    """The same for two batches that nest alike."""
    return repr(tf.nest.map_structure(lambda x: x is None, structure))


def traced(function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> tuple[tf.Graph, Tensors, Any]:
    """The graph, its inputs and the result. Nothing orders its effects, so any part can run alone."""
    found: list[Any] = []
    graph = tf.compat.v1.wrap_function(lambda *x: found.extend([list(x), function(*x)]), list(specs)).graph
    return graph, found[0], found[1]


def _definition(graph: tf.Graph, results: Tensors, keep: Iterable[tf.Operation]) -> Any:
    """What `results` and `keep` need, with captured tensors as constants."""
    keep = list(keep)
    needed = ancestors([*results, *(x for op in keep for x in op.inputs)]).union(keep)
    while waiting := {other for op in needed for other in op.control_inputs} - needed:
        needed |= waiting | ancestors(x for op in waiting for x in op.inputs)
    names = {op.name for op in needed}
    constants = {inner.op.name: outer for outer, inner in graph.captures if outer.dtype != tf.resource}
    whole = graph.as_graph_def(add_shapes=True)
    definition = tf.compat.v1.GraphDef(versions=whole.versions, library=whole.library)
    for node in (node for node in whole.node if node.name in names):
        if node.name in constants:
            node.op = "Const"
            node.attr.pop("shape", None)
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(constants[node.name].numpy()))
        node.attr.pop("_class", None)  # Colocation, perhaps with a node that is left out.
        node.device = ""
        definition.node.append(node)
    return definition


def nodes(definition: Any) -> Iterator[Any]:
    """Those of the graph, and of the functions that it calls."""
    library = {function.signature.name: function for function in definition.library.function}
    pending = list(definition.node)
    while pending:
        yield (node := pending.pop())
        called = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in filter(library.__contains__, [node.op, *called]):
            pending += library.pop(name).node_def


def per_example(ids: tf.Tensor) -> bool:
    """Whether each example has ids of its own here. Positions are looked up once for the whole batch."""

    def other_axis(op: tf.Operation) -> bool:
        sliced = op.type == "StridedSlice" and op.inputs[0].op.type == "Shape"
        return sliced and bool(np.all(tf.get_static_value(op.inputs[1])))

    found = ancestors([ids])
    return any(op.type == "Placeholder" for op in ancestors([ids], filter(other_axis, found)))


def variables_behind(loss: tf.Tensor) -> set[int]:
    """The ids of the handles of all variables that its gradient can reach."""
    seen, pending = set(), [loss.op]
    while pending:
        if (op := pending.pop()) not in seen and op.type != "StopGradient":
            seen.add(op)
            pending += [x.op for x in op.inputs if not (x.dtype.is_integer or x.dtype.is_bool)]
    return {id(outer) for outer, inner in loss.graph.captures if inner.op in seen}


def _register(definition: Any) -> None:
    """Importing a graph does not tell the runtime of its functions, which another process has made."""
    for function in definition.library.function:
        if not context.context().has_function(function.signature.name):
            context.context().add_function_def(function)


def _require_pure(definition: Any, resources: Sequence[Any]) -> None:
    for node in nodes(definition):
        if "seed2" in node.attr or "PyFunc" in node.op:
            raise Unsplittable(f"{node.name} is a {node.op}, which gives another result each time it runs")
    if resources:
        raise Unsplittable("a layer reads a table, or a variable that is not among its weights")


class Program:
    """A part of a graph. Variables and tables stay behind: `resources` says which ones it needs."""

    def __init__(
        self, graph: tf.Graph, inputs: Tensors, outputs: Tensors, effects: Sequence[tf.Operation] = ()
    ) -> None:
        self.definition = _definition(graph, outputs, [*effects, *(x.op for x in inputs)])
        kept = {node.name for node in self.definition.node}
        used = [pair for pair in graph.captures if pair[0].dtype == tf.resource and pair[1].op.name in kept]
        self.resources: Tensors = [outer for outer, _ in used]
        self._graph = graph  # It keeps the script's Python functions alive.
        self._specs = [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
        self._inputs = [x.name for x in (*inputs, *(inner for _, inner in used))]
        self._outputs, self._effects = [x.name for x in outputs], [op.name for op in effects]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"resources": [], "_graph": None}

    def pure(self) -> "Program":
        _require_pure(self.definition, self.resources)
        return self

    def inline(self, *values: tf.Tensor) -> Tensors:
        """Copies it into the function being traced, on values for its inputs and then its resources."""
        _register(self.definition)
        fed = dict(zip(self._inputs, map(tf.convert_to_tensor, values), strict=True))
        wanted = [name for name in self._outputs if name not in fed] + self._effects
        found = fed | dict(zip(wanted, tf.import_graph_def(self.definition, fed, wanted) or [], strict=True))
        with tf.control_dependencies([found[name] for name in self._effects]):
            return [tf.identity(found[name]) for name in self._outputs]

    def function(self, resources: Tensors | None = None) -> Callable[..., Tensors]:
        handles = self.resources if resources is None else resources
        return tf.function(lambda *x: self.inline(*x, *handles), self._specs, autograph=False)


class SentTrace:
    """A block's trace that can be pickled."""

    def __init__(self, trace: BlockGraph) -> None:
        groups = [
            trace.weights,
            trace.inputs,
            trace.outputs,
            trace.d_outputs,
            trace.d_inputs,
            trace.d_weights,
        ]
        self._names = [[None if x is None else x.name for x in group] for group in groups]
        self._definition = Program(trace.graph, [], leaves(groups)).pure().definition

    def open(self) -> BlockGraph:
        _register(self._definition)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(self._definition, name="")
        return BlockGraph(
            graph, *([name and graph.get_tensor_by_name(name) for name in x] for x in self._names)
        )
