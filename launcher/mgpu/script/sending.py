"""A chain as it travels to the ranks, with graphs in place of the script's layers."""

from dataclasses import dataclass, replace

import tensorflow as tf

from mgpu.engine.backward_split import Tensors, trace
from mgpu.engine.layout import Plan
from mgpu.layers.tracing import Options, bound, tracing
from mgpu.model import Block, Link, Lookup
from mgpu.script.graphs import Program, SentTrace, per_example, traced
from mgpu.script.links import KerasChain, Weight


@dataclass(frozen=True, eq=False)
class SentSegment:
    name: str
    weights: list[Weight]
    graph: SentTrace | Program
    """The first for training, the second for evaluation."""


def _with_graphs(chain: KerasChain, graphs: dict[str, SentTrace | Program]) -> KerasChain:
    def sent(link: Link) -> Link:
        if not isinstance(link, Block):
            return link
        return replace(link, layer=SentSegment(link.name, link.weights, graphs[link.name]))

    return replace(chain, links=[*map(sent, chain.links)])


def for_training(chain: KerasChain, plan: Plan) -> KerasChain:
    sparse = {link.table.rows.path for link in chain.links if isinstance(link, Lookup)}
    dense, graphs = set[str](), dict[str, SentTrace | Program]()
    for block in (link for link in chain.links if isinstance(link, Block)):
        found = trace(chain, block, plan.recompute[block.name], fuse=plan.xla == "kernels")
        graphs[block.name] = SentTrace(found)
        for weight, d in zip(block.weights, found.d_weights, strict=True):
            if d is not None:  # This operation is how TensorFlow makes a sparse gradient dense.
                listed = d.op.type == "UnsortedSegmentSum" and per_example(d.op.inputs[1])
                (sparse if listed else dense).add(weight.path)
    return replace(_with_graphs(chain, graphs), sparse=sparse - dense)


def for_evaluation(chain: KerasChain, plan: Plan) -> KerasChain:
    def graph(block: Block) -> Program:
        weights = [tf.TensorSpec(w.shape, chain.storage_dtype(w)) for w in block.weights]

        def infer(*flat: tf.Tensor) -> Tensors:
            options = Options(training=False, fuse=plan.xla == "kernels")
            with tracing(options), bound(block.weights, list(flat[: len(weights)])):
                return block.layer(*flat[len(weights) :], training=False)

        return Program(*traced(infer, weights + chain.input_specs(block))).pure()

    return _with_graphs(chain, {link.name: graph(link) for link in chain.links if isinstance(link, Block)})
