"""What the executor asks of each link of the chain, and how an ordinary block does it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import tensorflow as tf

from mgpu.comm.buffers import add, after
from mgpu.comm.world import Named
from mgpu.engine.chain import Chain
from mgpu.engine.cut import Part, Tensors, Trace, trace
from mgpu.engine.feed import Micro
from mgpu.engine.layout import Plan
from mgpu.engine.staged import Staged
from mgpu.engine.store import Store
from mgpu.layers.tracing import Options, bound, tracing
from mgpu.model import NOISE, Block, Fields, Total

States = dict[str, Tensors]
"""What each block carries through time, by its name."""


@dataclass
class Work:
    """One micro-batch on its way through a stage."""

    micro: Micro
    fields: Fields
    """This rank's own."""
    seed: float | None
    """The gradient of each token's loss, or None if no gradient is taken."""
    states: States
    d_states: States
    """The gradients of those. Ranges of time in one batch share both."""
    keep_padding: bool
    values: Named = field(default_factory=dict)
    gradients: Named = field(default_factory=dict)
    saved: dict[str, Any] = field(default_factory=dict)
    """What each link keeps for its later passes."""
    losses: Tensors = field(default_factory=list)
    """This rank's share of the summed loss, in parts."""

    def add_gradient(self, name: str, gradient: tf.Tensor) -> None:
        self.gradients[name] = self.gradients[name] + gradient if name in self.gradients else gradient


class Passes(Protocol):
    def forward(self, work: Work) -> None: ...

    def backward(self, work: Work) -> None:
        """Turns the gradients of the link's outputs into those of its inputs."""

    def weights(self, work: Work) -> None:
        """Adds to the gradients in the store."""


class BlockPasses:
    def __init__(
        self, block: Block, chain: Chain, store: Store, plan: Plan, traced: Trace | None = None
    ) -> None:
        self._block, self._chain, self._store, self._xla = block, chain, store, plan.xla
        recompute = plan.recompute[block.name]
        self._trace = traced or trace(
            chain, block, recompute, fuse=plan.xla == "kernels", sliced=plan.along_time
        )
        self._parts = self._trace.parts(recompute)
        self._functions = [self._compile(part) for part in self._parts]
        self._feeds = [_names(part.feeds) for part in self._parts]
        self._fetches = [_names(part.fetches) for part in self._parts]
        self._sources = [name for name in block.reads if name not in chain.fields]

    def _with_weights(self, function: Callable[..., Tensors]) -> Callable[..., Tensors]:
        if self._xla == "blocks":
            function = tf.function(function, jit_compile=True, autograph=False)
        return lambda *inputs: function(*map(self._store.value, self._block.layer.weights), *inputs)

    def _compile(self, part: Part) -> Callable[..., Tensors]:
        def run(*inputs: tf.Tensor) -> Tensors:
            results = self._with_weights(functools.partial(self._trace.run, part))(*inputs)
            if part is not self._parts[-1]:
                return results
            found = dict(zip(_names(part.fetches), results, strict=True))
            for weight, d in zip(self._block.layer.weights, self._trace.d_weights, strict=True):
                if d is not None:
                    with tf.control_dependencies(results):
                        results = [add(self._store.gradient(weight), found[d.name])]
            return [after(results)]

        return Staged(run, [tf.TensorSpec(x.shape, x.dtype) for x in part.feeds])

    @functools.cached_property
    def _infer(self) -> Callable[..., Tensors]:
        layer, count = self._block.layer, len(self._block.layer.weights)

        def infer(*flat: tf.Tensor) -> Tensors:
            options = Options(training=False, fuse=self._xla == "kernels")
            with tracing(options), bound(layer.weights, list(flat[:count])):
                return tf.nest.flatten(layer(*flat[count:], training=False))

        return Staged(self._with_weights(infer), self._chain.input_specs(self._block))

    def _run(self, index: int, known: Named, wanted: Tensors) -> Tensors:
        """Runs a pass on `known`, leaving in it only what the later passes need."""
        if fetches := self._fetches[index]:
            results = self._functions[index](*(known[name] for name in self._feeds[index]))
            known.update(zip(fetches, results, strict=False))
        results = [known[name] for name in _names(wanted)]
        for name in set(known).difference(*self._feeds[index + 1 :]):
            del known[name]
        return results

    def forward(self, work: Work) -> None:
        block = self._block
        inputs = [work.values[name] if name in self._sources else work.fields[name] for name in block.reads]
        if block.carries_state:
            inputs += work.states.get(block.name) or block.layer.initial_state(len(work.fields[NOISE]))
        if work.seed is None:
            outputs = self._infer(*inputs)
        else:
            work.saved[block.name] = dict(zip(_names(self._trace.inputs), inputs, strict=True))
            outputs = self._run(0, work.saved[block.name], self._trace.outputs)
        work.values.update(zip(block.writes, outputs, strict=False))
        work.states[block.name] = outputs[len(block.writes) :]

    def backward(self, work: Work) -> None:
        block = self._block
        d_state = work.d_states.get(block.name) or [
            tf.raw_ops.ZerosLike(x=x) for x in work.states[block.name]
        ]
        known = work.saved[block.name]
        known.update(
            zip(
                _names(self._trace.d_outputs), [*map(work.gradients.pop, block.writes), *d_state], strict=True
            )
        )
        d_inputs = self._run(1, known, self._trace.d_inputs)
        for name, gradient in zip(self._sources, d_inputs, strict=False):
            work.add_gradient(name, gradient)
        work.d_states[block.name] = d_inputs[len(self._sources) :]

    def weights(self, work: Work) -> None:
        self._run(2, work.saved.pop(self._block.name), [])


class TotalPasses:
    def __init__(self, total: Total) -> None:
        self._name = total.costs

    def forward(self, work: Work) -> None:
        costs = work.values[self._name]
        work.losses.append(tf.reduce_sum(tf.cast(costs, tf.float64)))
        if work.seed is not None:
            work.add_gradient(self._name, tf.fill(costs.shape, work.seed))

    def backward(self, work: Work) -> None:
        """The gradient of a sum is known in the forward pass."""

    def weights(self, work: Work) -> None:
        """It has none."""


def _names(tensors: Tensors) -> list[str]:
    return [x.name for x in tensors]
