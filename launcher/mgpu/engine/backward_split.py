"""Cutting a block's graph into its three passes: forward, input gradients, and weight gradients.

The block and its gradient are traced once, as one graph. Each pass is the part of that graph which its
results need and no earlier pass has run. So any Keras layer can defer its weight gradients or recompute its
forward pass without being written for it, and what it stores in between is known exactly.
"""

import functools
from dataclasses import dataclass

import tensorflow as tf

from mgpu.compat.keras import stateless_scope
from mgpu.engine.attention import score_operations
from mgpu.engine.chain import Chain
from mgpu.engine.graph_chain import GraphBlock
from mgpu.engine.layout import RECOMPUTE_SPAN
from mgpu.engine.subgraphs import Part, Subgraphs, Tensors
from mgpu.errors import InputError
from mgpu.layers.tracing import Options, bound, tracing
from mgpu.model import Block
from mgpu.recipe.settings import Recompute


@dataclass(frozen=True)
class BlockGraph(Subgraphs):
    """A block and its gradient in one graph."""

    inputs: Tensors
    d_outputs: Tensors
    outputs: Tensors
    d_inputs: Tensors
    """For the inputs that are not fields of the batch."""
    d_weights: list[tf.Tensor | None]

    def parts(self, recompute: Recompute) -> list[Part]:
        results = [self.outputs, self.d_inputs, [d for d in self.d_weights if d is not None]]
        scores = self.scores if recompute == "attention" else ()
        return self.cut([self.inputs, self.d_outputs, []], results, recompute == "block", forget=scores)

    @functools.cached_property
    def scores(self) -> set[tf.Operation]:
        return score_operations(self.inputs, self.outputs)


def trace(
    chain: Chain,
    block: Block | GraphBlock,
    recompute: Recompute,
    fuse: bool,
    sliced: bool = False,
    whole: bool = False,
) -> BlockGraph:
    """`sliced`: the block will run on short ranges of time. `whole`: XLA will compile each pass."""
    if isinstance(block, GraphBlock):
        names = [*block.graph.names[1], *block.graph.names[2]]
        specs = [chain.specs[name] for name in (*block.reads, *block.gradient_reads)]
        graph, tensors = block.graph.open(
            {str(name): spec.shape for name, spec in zip(names, specs, strict=True)}
        )
        return BlockGraph(graph, *tensors)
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
        found.extend([weights, inputs, d_outputs, outputs, d_inputs, d_weights])

    return BlockGraph(tf.compat.v1.wrap_function(both_ways, tf.nest.flatten(groups)).graph, *found)
