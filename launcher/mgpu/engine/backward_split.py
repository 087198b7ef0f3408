"""Cutting a block's graph into its three passes: forward, input gradients, and weight gradients.

The block and its gradient are traced once, as one graph. Each pass is the part of that graph which its
results need and no earlier pass has run. So any Keras layer can defer its weight gradients or recompute its
forward pass without being written for it, and what it stores in between is known exactly.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from mgpu.compat.keras import stateless_scope
from mgpu.engine.chain import Chain
from mgpu.engine.layout import RECOMPUTE_SPAN
from mgpu.errors import InputError
from mgpu.layers.tracing import Options, ancestors, bound, tracing
from mgpu.model import Block
from mgpu.recipe.settings import Recompute

Tensors = list[tf.Tensor]

SHAPE_OPERATIONS = ("Shape", "ShapeN", "Size")


@dataclass(frozen=True)
class Part:
    feeds: Tensors
    """What the pass takes from outside, besides the weights."""
    fetches: Tensors
    """Its results, and what later passes take from it."""


@dataclass(frozen=True)
class BlockGraph:
    graph: tf.Graph
    weights: Tensors
    inputs: Tensors
    outputs: Tensors
    d_outputs: Tensors
    d_inputs: Tensors
    """For the inputs that are not fields of the batch."""
    d_weights: list[tf.Tensor | None]

    def parts(self, recompute: Recompute) -> tuple[Part, Part, Part]:
        given = {x.op for x in self.inputs + self.d_outputs}
        # Anything else depends only on weights, constants and shapes, and is cheaper to redo than to store.
        varying = descendants(self.graph, given, SHAPE_OPERATIONS)
        results = [self.outputs, self.d_inputs, [d for d in self.d_weights if d is not None]]
        needed = ancestors([x for tensors in results for x in tensors])
        done, stages, feeds = set(given), [], []
        for index, tensors in enumerate(results):
            ops = ancestors(tensors, done)
            forgotten = index == 0 and recompute == "block"
            for op in [] if forgotten else self.graph.get_operations():
                if op in needed and op in varying and op not in done and _runs_early(op):
                    missing = ancestors(op.inputs, done | ops)
                    if not missing & varying:
                        ops |= {op, *missing}
            feeds.append(
                _unique(x for x in [*(x for op in ops for x in op.inputs), *tensors] if x.op in done)
            )
            stages.append(set() if forgotten else ops & varying)
            done |= stages[-1]
        forward, backward, weights = (
            Part(
                feeds[i],
                _unique([*results[i], *(x for later in feeds[i + 1 :] for x in later if x.op in ops)]),
            )
            for i, ops in enumerate(stages)
        )
        return forward, backward, weights

    @functools.cached_property
    def _library(self) -> object:
        return self.graph.as_graph_def().library

    def operations(self, part: Part) -> list[tf.Operation]:
        """In the order that they run."""
        needed = ancestors(part.fetches, {x.op for x in self.weights + part.feeds})
        return [op for op in self.graph.get_operations() if op in needed]

    def run(self, part: Part, *values: tf.Tensor) -> Tensors:
        """Copies a part into the function being traced, on `values` for the weights and the part's feeds."""
        feeds = self.weights + part.feeds
        definition = tf.compat.v1.GraphDef(versions=self.graph.graph_def_versions, library=self._library)
        renamed = {x.name: f"fed_{i}" for i, x in enumerate(feeds)}
        for x in feeds:
            definition.node.add(name=renamed[x.name], op="Placeholder").attr[
                "dtype"
            ].type = x.dtype.as_datatype_enum
        previous: list[str] = []
        for op in self.operations(part):
            node = definition.node.add()
            node.CopyFrom(op.node_def)
            node.attr.pop("_class", None)  # Colocation, perhaps with a node of another part.
            node.input[: len(op.inputs)] = [renamed.get(x.name, x.name) for x in op.inputs]
            if op.inputs:  # A fixed order makes the peak memory the same each time, and predictable.
                node.input.extend(previous)
                previous = [f"^{op.name}"]
        wanted = [f"{renamed[x.name]}:0" if x.name in renamed else x.name for x in part.fetches]
        results = tf.import_graph_def(definition, dict(zip(renamed.values(), values, strict=True)), wanted)
        for result, x in zip(results, part.fetches, strict=True):
            result.set_shape(x.shape)
        return results


def trace(
    chain: Chain, block: Block, recompute: Recompute, fuse: bool, sliced: bool = False, whole: bool = False
) -> BlockGraph:
    """`sliced`: the block will run on short ranges of time. `whole`: XLA will compile each pass."""
    span = RECOMPUTE_SPAN if recompute == "time" else 0
    options = Options(fuse=fuse, span=span, transpose=fuse and not sliced, whole=whole)
    variables = block.layer.weights
    groups = [
        [tf.TensorSpec(weight.shape, chain.storage_dtype(weight)) for weight in variables],
        chain.input_specs(block),
        chain.output_specs(block),
    ]
    found: list[Tensors] = []

    def both_ways(*flat: tf.Tensor) -> None:
        weights, inputs, d_outputs = tf.nest.pack_sequence_as(groups, flat)
        names = [*block.reads, *(None for _ in chain.states[block.name])]
        sources = [x for name, x in zip(names, inputs, strict=True) if name not in chain.fields]
        with tracing(options):
            with bound(variables, weights):
                scope = stateless_scope()
                scope.collect_losses, before = True, dict(scope.state_mapping)
                outputs = tf.nest.flatten(block.layer(*inputs, training=True))
            if scope.losses or any(x is not before.get(key) for key, x in scope.state_mapping.items()):
                raise InputError(
                    f"The block {block.name} adds a loss or changes a variable, as Keras's Dropout and "
                    "BatchNormalization do. A block may only compute its outputs; see mgpu.layers.dropout."
                )
            gradients = tf.gradients(outputs, sources + weights, d_outputs)
        dense = [None if d is None else tf.convert_to_tensor(d) for d in gradients]
        d_inputs = [tf.zeros_like(x) if d is None else d for x, d in zip(sources, dense, strict=False)]
        d_weights = [
            d if v.trainable else None for v, d in zip(variables, dense[len(sources) :], strict=True)
        ]
        found.extend([weights, inputs, outputs, d_outputs, d_inputs, d_weights])

    return BlockGraph(tf.compat.v1.wrap_function(both_ways, tf.nest.flatten(groups)).graph, *found)


def descendants(graph: tf.Graph, ops: set[tf.Operation], ends: Sequence[str] = ()) -> set[tf.Operation]:
    """These operations and all that depend on them, but not by way of an operation of a type in `ends`."""
    found = set(ops)
    for op in graph.get_operations():
        if any(x.op in found and x.op.type not in ends for x in op.inputs):
            found.add(op)
    return found


def _runs_early(op: tf.Operation) -> bool:
    """So that a later pass is handed a shape instead of a tensor, and a tensor instead of a list."""
    unlisting = op.type in ("Identity", "TensorListStack") and op.inputs[0].dtype == tf.variant
    return unlisting or op.type in SHAPE_OPERATIONS


def _unique(tensors: Iterable[tf.Tensor]) -> Tensors:
    return sorted({x.name: x for x in tensors}.values(), key=lambda x: x.name)
