"""What the executor asks of each link of the chain, and how an ordinary block does it.

A link's passes may be recorded once and replayed (`replay.py`). So all that they learn from a batch's values
is worked out beforehand, in `prepare`, and they touch tensors only through `FastCall` functions.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import tensorflow as tf

from mgpu.comm.buffers import add, after
from mgpu.comm.world import Named
from mgpu.engine.backward_split import trace
from mgpu.engine.chain import Chain
from mgpu.engine.compiled import compiled_if
from mgpu.engine.fast_call import FastCall
from mgpu.engine.feed import Micro
from mgpu.engine.flat_params import FlatParams, as_bucket, as_stored
from mgpu.engine.layout import Plan
from mgpu.engine.program import Perform, Program
from mgpu.engine.sharding import Buckets, Shards
from mgpu.engine.subgraphs import Part, Subgraphs, Tensors
from mgpu.layers.tracing import Options, bound, tracing
from mgpu.model import Block, Fields, Total

States = dict[str, Tensors]
"""What each block carries through time, by its name."""

Indices = dict[str, Any]
"""Nested arrays that the host derives from a micro-batch for one link."""


@functools.cache
def _adder(count: int, dtype: tf.DType, rank: int) -> FastCall:
    return FastCall(lambda *parts: tf.add_n(parts))


_zero = FastCall(lambda: tf.zeros([], tf.float64))


def zero() -> tf.Tensor:
    """The start of a sum, made on the device."""
    return _zero()[0]


def total_of(parts: Tensors) -> tf.Tensor:
    first, *others = parts
    return _adder(len(parts), first.dtype, len(first.shape))(*parts)[0] if others else first


@dataclass
class Work:
    """One micro-batch on its way through a stage."""

    fields: Fields
    """Those of this rank's own that the stage's blocks read."""
    indices: dict[str, Indices]
    """By the link's name."""
    loss_scale: tf.Tensor | None
    """The gradient of each token's loss, or None if no gradient is taken."""
    states: States
    d_states: States
    """The gradients of those. Ranges of time in one batch share both."""
    values: Named = field(default_factory=dict)
    gradients: Named = field(default_factory=dict)
    saved: dict[str, Any] = field(default_factory=dict)
    """What each link keeps for its later passes."""
    losses: Tensors = field(default_factory=list)
    """This rank's share of the summed loss, in parts."""
    results: Named = field(default_factory=dict)
    """What has left the chain."""

    def add_gradient(self, name: str, gradient: tf.Tensor) -> None:
        self.gradients[name] = (
            total_of([self.gradients[name], gradient]) if name in self.gradients else gradient
        )


class Passes(Protocol):
    """What one link does with a micro-batch."""

    def prepare(self, micro: Micro, own: Fields, keep_padding: bool) -> Indices:
        """With `keep_padding`, the arrays' shapes depend only on those of the fields."""

    def forward(self, work: Work) -> None: ...

    def backward(self, work: Work) -> None:
        """Turns the gradients of the link's outputs into those of its inputs."""

    def weights(self, work: Work) -> None:
        """Adds to the gradients in the store."""


class TotalPasses:
    """The sum of a block's costs."""

    def __init__(self, total: Total) -> None:
        self._name = total.costs
        self._sum = FastCall(lambda costs: tf.reduce_sum(tf.cast(costs, tf.float64)))
        self._gradient = FastCall(lambda costs, loss_scale: tf.fill(tf.shape(costs), loss_scale))

    def prepare(self, micro: Micro, own: Fields, keep_padding: bool) -> Indices:
        return {}

    def forward(self, work: Work) -> None:
        costs = work.values[self._name]
        work.losses += self._sum(costs)
        if work.loss_scale is not None:
            work.add_gradient(self._name, *self._gradient(costs, work.loss_scale))

    def backward(self, work: Work) -> None:
        """The gradient of a sum is known in the forward pass."""

    def weights(self, work: Work) -> None:
        """A sum has no weights."""


class BlockPasses:
    """The three parts of an ordinary block's traced graph."""

    def __init__(
        self, block: Block, chain: Chain, store: FlatParams, plan: Plan, perform: Perform, shards: Shards
    ) -> None:
        self._block, self._chain, self._store, self._shards = block, chain, store, shards
        self._fuse, self._whole = plan.xla == "kernels", plan.xla == "blocks"
        recompute = plan.recompute[block.name]
        self._trace = trace(chain, block, recompute, self._fuse, plan.along_time, self._whole)
        parts = self._trace.parts(recompute)
        self._inputs = {w.path: x for w, x in zip(block.weights, self._trace.weights, strict=True)}
        self._resident = [weight for weight in block.weights if not store.sharded([weight])]
        self._sharded = [weight for weight in block.weights if store.sharded([weight])]
        self._gathered = [self._sharded_weights_in(part) for part in parts]
        self._needs = [store.sharded(weights) for weights in self._gathered]
        pairs = zip(block.weights, self._trace.d_weights, strict=True)
        self._d_weights = {weight.path: d.name for weight, d in pairs if d is not None}
        self._scattered = store.sharded([w for w in self._sharded if w.path in self._d_weights])
        graph = Subgraphs(self._trace.graph, [self._inputs[weight.path] for weight in self._resident])
        self._programs = [
            Program(graph, self._fed(part, gathered), self._weights, perform, self._whole, last)
            for part, gathered, last in zip(
                parts,
                self._gathered,
                [None, None, functools.partial(self._accumulating, parts[2])],
                strict=True,
            )
        ]
        self._feeds = [_names(part.feeds) for part in parts]
        self._fetches = [_names(part.fetches) for part in parts]
        self._zeros_like = FastCall(lambda *states: [tf.raw_ops.ZerosLike(x=x) for x in states])

    def _weights(self) -> Tensors:
        return [self._store.value(weight) for weight in self._resident]

    def _sharded_weights_in(self, part: Part) -> list[Any]:
        operations = self._trace.operations(part) if self._sharded else []
        read = {x.name for op in operations for x in op.inputs}.union(_names(part.fetches))
        return [weight for weight in self._sharded if self._inputs[weight.path].name in read]

    def _fed(self, part: Part, gathered: list[Any]) -> Part:
        """A gathered weight has no lasting place, so it is an argument."""
        return replace(part, feeds=[*(self._inputs[weight.path] for weight in gathered), *part.feeds])

    def needs(self, index: int, training: bool) -> Buckets:
        """The sharded buckets that the forward (0), backward (1) or weights (2) pass gathers."""
        return self._store.sharded(self._sharded) if self._infers(training) else self._needs[index]

    def _infers(self, training: bool) -> bool:
        """A script's chain has been traced for the one thing that it does."""
        return not training and isinstance(self._block, Block)

    def _accumulating(self, part: Part, run: Callable[..., Tensors]) -> Callable[..., Tensors]:
        """Adds the gradients that `run` gives to the store. It returns those of sharded buckets instead."""
        names = self._d_weights
        trained = [weight for weight in self._resident if weight.path in names]
        # Each addition is an operation of its own, which costs a GPU's host more than joining its parts.
        groups = self._store.neighbours(trained) if self._whole else [[weight] for weight in trained]

        def differentiate(*inputs: tf.Tensor) -> Tensors:
            found = dict(zip(_names(part.fetches), run(*inputs), strict=True))
            weights = (weight for weight in self._block.weights if weight.path in names)
            by_path = {w.path: tf.ensure_shape(found[names[w.path]], w.shape) for w in weights}
            gradients = [[by_path[weight.path] for weight in group] for group in groups]
            return [
                *(as_stored(parts) if self._whole else parts[0] for parts in gradients),
                *(as_bucket(bucket, by_path) for bucket in self._scattered),
            ]

        program = compiled_if(self._whole, differentiate)

        def accumulate(*inputs: tf.Tensor) -> Tensors:
            done = gradients = program(*inputs)
            for group, gradient in zip(groups, gradients, strict=False):
                with tf.control_dependencies(done):
                    done = [add(self._store.gradients(group), gradient)]
            return [after(done), *gradients[len(groups) :]]

        return accumulate

    @functools.cached_property
    def _infer(self) -> FastCall:
        layer, count = self._block.layer, len(self._sharded)

        def infer(*inputs: tf.Tensor) -> Tensors:
            options = Options(training=False, fuse=self._fuse, whole=self._whole)
            values = [*self._weights(), *inputs[:count]]
            with tracing(options), bound([*self._resident, *self._sharded], values):
                return tf.nest.flatten(layer(*inputs[count:], training=False))

        gathered = [tf.TensorSpec.from_tensor(self._inputs[weight.path]) for weight in self._sharded]
        return FastCall(compiled_if(self._whole, infer), [*gathered, *self._chain.input_specs(self._block)])

    def _gather(self, buckets: Buckets, weights: list[Any]) -> Tensors:
        found = self._shards.gather(buckets)
        return [found[weight.path] for weight in weights]

    def _call(self, index: int, known: Named) -> Tensors:
        if not self._fetches[index]:
            return []
        gathered = self._gather(self._needs[index], self._gathered[index])
        return self._programs[index](*gathered, *(known[name] for name in self._feeds[index]))

    def _run(self, index: int, known: Named, wanted: Tensors) -> Tensors:
        """Runs a pass on `known`, leaving in it only what the later passes need."""
        known.update(zip(self._fetches[index], self._call(index, known), strict=True))
        results = [known[name] for name in _names(wanted)]
        for name in set(known).difference(*self._feeds[index + 1 :]):
            del known[name]
        return results

    def prepare(self, micro: Micro, own: Fields, keep_padding: bool) -> Indices:
        return {}

    def forward(self, work: Work) -> None:
        block = self._block
        inputs = [work.values[name] if name in work.values else work.fields[name] for name in block.reads]
        inputs += work.states.get(block.name, [])
        if self._infers(training=work.loss_scale is not None):
            outputs = self._infer(*self._gather(self.needs(0, training=False), self._sharded), *inputs)
        else:
            work.saved[block.name] = dict(zip(_names(self._trace.inputs), inputs, strict=True))
            outputs = self._run(0, work.saved[block.name], self._trace.outputs)
        work.values.update(zip(block.writes, outputs, strict=False))
        if block.carries_state:
            work.states[block.name] = outputs[len(block.writes) :]

    def backward(self, work: Work) -> None:
        block = self._block
        d_outputs = [work.gradients.pop(name) for name in self._chain.gradient_reads(block)]
        if block.carries_state:
            d_outputs += work.d_states.get(block.name) or self._zeros_like(*work.states[block.name])
        known = work.saved[block.name]
        known.update(zip(_names(self._trace.d_outputs), d_outputs, strict=True))
        del d_outputs
        d_inputs = self._run(1, known, self._trace.d_inputs)
        sources = self._chain.gradient_writes(block)
        for name, gradient in zip(sources, d_inputs, strict=False):
            work.add_gradient(name, gradient)
        work.d_states[block.name] = d_inputs[len(sources) :]

    def weights(self, work: Work) -> None:
        self._shards.settle()
        gradients = self._call(2, work.saved.pop(self._block.name))[1:]
        self._shards.scatter(self._scattered, gradients)


def _names(tensors: Tensors) -> list[str]:
    return [x.name for x in tensors]
