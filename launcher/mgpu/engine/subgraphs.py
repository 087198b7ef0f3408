"""Running parts of a traced graph as functions of their own."""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from mgpu.compat.tensorflow import register_function
from mgpu.layers.tracing import ancestors

Tensors = list[tf.Tensor]

SHAPE_OPERATIONS = ("Shape", "ShapeN", "Size")

EXTERNAL = "PyFuncStateless"
"""The type of a node that TensorFlow never runs. Its token names a task for Python, such as a collective."""


@dataclass(frozen=True)
class Part:
    """A piece of a graph, given by its borders."""

    feeds: Tensors
    """What it takes from outside, besides the weights."""
    fetches: Tensors
    """Its results, and what later parts take from it."""
    after: frozenset[tf.Operation] = frozenset()
    """The operations of earlier parts that some of its own must follow."""


@dataclass(frozen=True)
class SerializedGraph:
    """A graph that can be sent to another process, with groups of its tensors by name."""

    definition: bytes
    names: list[list[str | None]]

    def open(self, shapes: dict[str, tf.TensorShape] | None = None) -> tuple[tf.Graph, list[Tensors]]:
        """`shapes` narrow those of some inputs."""
        definition = tf.compat.v1.GraphDef.FromString(self.definition)
        for function in definition.library.function:
            register_function(function)
        for node in definition.node if shapes else ():
            if (shape := (shapes or {}).get(f"{node.name}:0")) is not None:
                node.attr["shape"].shape.CopyFrom(shape.as_proto())
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(definition, name="")
        groups = [
            [None if name is None else graph.get_tensor_by_name(name) for name in x] for x in self.names
        ]
        return graph, groups


@dataclass(frozen=True)
class Subgraphs:
    """A graph whose parts can all read the `weights`."""

    graph: tf.Graph
    weights: Tensors

    @functools.cached_property
    def _order(self) -> dict[tf.Operation, int]:
        return {op: index for index, op in enumerate(self.graph.get_operations())}

    @functools.cached_property
    def _library(self) -> object:
        return self.graph.as_graph_def().library

    def cut(
        self,
        arrivals: list[Tensors],
        results: list[Tensors],
        forget_first: bool = False,
        once: bool = False,
        forget: Collection[tf.Operation] = (),
    ) -> list[Part]:
        """Parts that run one after another. Each may use its `arrivals`, and gives its `results`.

        What depends only on weights, constants and shapes is cheaper to redo than to store, unless everything
        must run `once`. With `forget_first`, the first part stores nothing at all. Nor does it store what
        the operations in `forget` give.
        """
        given = {x.op for tensors in arrivals for x in tensors}
        needed = ancestors([x for tensors in results for x in tensors], given)
        if once:
            varying = (needed | given) - {x.op for x in self.weights}
        else:
            varying = descendants(self.graph, given, SHAPE_OPERATIONS)
        early = sorted(filter(_runs_early, needed & varying), key=self._order.__getitem__)
        done: set[tf.Operation] = set()
        stages, feeds, earlier = [], [], []
        for index, tensors in enumerate(results):
            done.update(x.op for x in arrivals[index])
            ops = ancestors(tensors, done)
            forgotten = index == 0 and forget_first
            for op in [] if forgotten else early:
                if op not in done and any(x.op in done or x.op in ops for x in op.inputs):
                    missing = ancestors(op.inputs, done | ops) if op.inputs[1:] else set()
                    if not missing & varying:
                        ops |= {op, *missing}
            feeds.append(
                _unique(x for x in [*(x for op in ops for x in op.inputs), *tensors] if x.op in done)
            )
            earlier.append(frozenset(other for op in ops for other in op.control_inputs if other in done))
            stages.append(set() if forgotten else (ops & varying).difference(() if index else forget))
            done |= stages[-1]
        fed = {x.name: x for tensors in feeds for x in tensors}.values()
        makers = {op: index for index, ops in enumerate(stages) for op in ops}
        stored: list[Tensors] = [[] for _ in stages]
        for x in (x for x in fed if x.op in makers):
            stored[makers[x.op]].append(x)
        return [Part(feeds[i], _unique([*results[i], *stored[i]]), earlier[i]) for i in range(len(stages))]

    def operations(self, part: Part) -> list[tf.Operation]:
        """In the order that they run."""
        needed = ancestors(part.fetches, {x.op for x in self.weights + part.feeds} | part.after)
        return sorted(needed, key=self._order.__getitem__)

    def run(self, part: Part, operations: list[tf.Operation], *values: tf.Tensor) -> Tensors:
        """Copies a part into the function being traced, on `values` for the weights and the part's feeds."""
        feeds, inside = self.weights + part.feeds, {f"^{op.name}" for op in operations}
        definition = tf.compat.v1.GraphDef(versions=self.graph.graph_def_versions, library=self._library)
        renamed = {x.name: f"fed_{i}" for i, x in enumerate(feeds)}
        for x in feeds:
            placeholder = definition.node.add(name=renamed[x.name], op="Placeholder")
            placeholder.attr["dtype"].type = x.dtype.as_datatype_enum
        previous: list[str] = []
        for op in operations:
            node = definition.node.add()
            node.CopyFrom(op.node_def)
            node.attr.pop("_class", None)  # Colocation, perhaps with a node of another part.
            controls = [name for name in node.input[len(op.inputs) :] if name in inside]
            node.input[:] = [*(renamed.get(x.name, x.name) for x in op.inputs), *controls]
            if op.inputs:  # A fixed order makes the peak memory the same each time, and predictable.
                node.input.extend(previous)
                previous = [f"^{op.name}"]
        wanted = [f"{renamed[x.name]}:0" if x.name in renamed else x.name for x in part.fetches]
        given = dict(zip(renamed.values(), map(tf.convert_to_tensor, values), strict=True))
        results = tf.import_graph_def(definition, given, wanted)
        for result, x in zip(results, part.fetches, strict=True):
            result.set_shape(x.shape)
        return results


def descendants(graph: tf.Graph, ops: set[tf.Operation], ends: Sequence[str] = ()) -> set[tf.Operation]:
    """These operations and all that depend on them, but not by way of an operation of a type in `ends`."""
    found = set(ops)
    for op in graph.get_operations():
        if any(
            other in found and other.type not in ends
            for other in (*(x.op for x in op.inputs), *op.control_inputs)
        ):
            found.add(op)
    return found


def _runs_early(op: tf.Operation) -> bool:
    """So that a later part is handed a shape instead of a tensor, and a tensor instead of a list."""
    unlisting = op.type in ("Identity", "TensorListStack") and op.inputs[0].dtype == tf.variant
    return unlisting or op.type in SHAPE_OPERATIONS


def _unique(tensors: Iterable[tf.Tensor]) -> Tensors:
    return sorted({x.name: x for x in tensors}.values(), key=lambda x: x.name)
