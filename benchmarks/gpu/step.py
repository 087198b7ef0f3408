"""The engine's step on the first rank of a one-stage layout, at its worst batch, without the transfers.

Blocks and the optimizer's update are the very functions that the engine compiles. Lookups, the loss's loop
over tiles, and the writes in place, which XLA cannot do on the engine's buffers, are restated here.
"""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from recorder import Recorder
from tape import Value

from mgpu.engine import recipe_rule
from mgpu.engine.backward_split import trace
from mgpu.engine.chain import Chain
from mgpu.engine.flat_params import grouped
from mgpu.engine.layout import SLOTS, Plan
from mgpu.engine.split import ceil_div, chunk_size, padded
from mgpu.engine.subgraphs import Tensors
from mgpu.layers.tracing import Options, tracing, wide
from mgpu.model import Block, Fields, Lookup, Loss
from mgpu.run.checkpoints import WEIGHTS

PASSES = ("forward", "backward", "weights")
UPDATE = "update"


class _Flow:
    """What the links of one micro-batch exchange."""

    def __init__(self, recorder: Recorder, fields: Fields) -> None:
        self._recorder = recorder
        self.values = {
            name: recorder.given(x.shape, tf.as_dtype(x.dtype)) if x.dtype.kind == "f" else recorder.exact(x)
            for name, x in fields.items()
        }
        self._gradients: dict[str, Value] = {}

    def add_gradient(self, label: str, name: str, gradient: Value) -> None:
        if name in self._gradients:
            (gradient,) = self._recorder.call(label, _sum, [self._gradients[name], gradient])
        self._gradients[name] = gradient

    def gradient(self, name: str) -> Value:
        """Random for the costs that end a chain."""
        value = self.values[name]
        return self._gradients.get(name) or self._recorder.given(value.shape, tf.as_dtype(value.dtype))


def _sum(x: tf.Tensor, y: tf.Tensor) -> Tensors:
    return [x + y]


def _accumulate(*both: tf.Tensor) -> Tensors:
    for part, total in zip(both, both[len(both) // 2 :], strict=False):
        total.assign_add(wide(part))
    return []


class _Block:
    def __init__(self, recorder: Recorder, block: Block, chain: Chain, plan: Plan) -> None:
        self._recorder, self._block, self._chain = recorder, block, chain
        self._trace = trace(chain, block, plan.recompute[block.name], fuse=False, whole=True)
        self._parts = self._trace.parts(plan.recompute[block.name])
        self._functions = [functools.partial(self._trace.run, part) for part in self._parts]
        self._weights = [recorder.given(x.shape, x.dtype, state=True) for x in self._trace.weights]
        self._totals = {
            d.name: recorder.given(x.shape, tf.float32, state=True)
            for x, d in zip(self._trace.weights, self._trace.d_weights, strict=True)
            if d is not None
        }
        self._known: dict[str, Value] = {}

    def _run(self, index: int, tensors: Tensors, values: Sequence[Value]) -> None:
        known, part = self._known, self._parts[index]
        known.update(zip((x.name for x in tensors), values, strict=True))
        if part.fetches:
            inputs = [*self._weights, *(known[x.name] for x in part.feeds)]
            results = self._recorder.call(self._label(index), self._functions[index], inputs)
            known.update(zip((x.name for x in part.fetches), results, strict=True))

    def _label(self, index: int) -> str:
        return f"{self._block.name} {PASSES[index]}"

    def _states(self, rows: int) -> list[Value]:
        return [
            self._recorder.given([rows, *x.shape[1:]], x.dtype) for x in self._chain.states[self._block.name]
        ]

    def forward(self, flow: _Flow, rows: int) -> None:
        self._run(0, self._trace.inputs, [*(flow.values[x] for x in self._block.reads), *self._states(rows)])
        for name, x in zip(self._block.writes, self._trace.outputs, strict=False):
            flow.values[name] = self._known[x.name]

    def backward(self, flow: _Flow, rows: int) -> None:
        self._run(1, self._trace.d_outputs, [*map(flow.gradient, self._block.writes), *self._states(rows)])
        sources = [name for name in self._block.reads if name not in self._chain.fields]
        for name, d in zip(sources, self._trace.d_inputs, strict=False):
            flow.add_gradient(self._label(1), name, self._known[d.name])
        self._run(2, [], [])
        if self._totals:
            parts = [self._known[name] for name in self._totals]
            self._recorder.call(self._label(2), _accumulate, parts, list(self._totals.values()))


def _ids(recorder: Recorder, shape: Sequence[int], words: int) -> Value:
    return recorder.exact(np.random.default_rng(0).integers(words, size=shape, dtype=np.int32))


def _gather(table: tf.Tensor, ids: tf.Tensor) -> Tensors:
    return [tf.gather(tf.reshape(table, [-1, table.shape[-1]]), ids)]


def _scatter(ids: tf.Tensor, gradient: tf.Tensor, total: tf.Variable) -> Tensors:
    total.scatter_nd_add(ids[..., None], wide(gradient))
    return []


class _Lookup:
    def __init__(self, recorder: Recorder, lookup: Lookup, chain: Chain, plan: Plan) -> None:
        self._recorder, self._lookup = recorder, lookup
        shape = [len(plan.layout.rows(lookup.table.size, 0)), lookup.table.width]
        self._table, self._total = (recorder.given(shape, x, state=True) for x in (chain.dtype, tf.float32))

    def forward(self, flow: _Flow, rows: int) -> None:
        name = self._lookup.name
        self._ids = _ids(self._recorder, flow.values[self._lookup.ids].shape, self._table.shape[0])
        (flow.values[name],) = self._recorder.call(f"{name} {PASSES[0]}", _gather, [self._table, self._ids])

    def backward(self, flow: _Flow, rows: int) -> None:
        name = self._lookup.name
        self._recorder.call(f"{name} {PASSES[2]}", _scatter, [self._ids, flow.gradient(name)], [self._total])


class _Loss:
    def __init__(self, recorder: Recorder, loss: Loss, chain: Chain, plan: Plan) -> None:
        self._recorder, self._loss, self._plan, self._dtype = recorder, loss, plan, chain.dtype
        self._call = functools.partial(recorder.call, f"{loss.name} {PASSES[0]}")
        words, self._tiles = range(len(plan.layout.rows(loss.layer.table.size, 0))), []
        for first in words[:: plan.loss_tile]:
            shape = [len(words[first:][: plan.loss_tile]), loss.layer.table.width]
            specs = [(shape, chain.dtype), (shape[:1], tf.float32)]
            weights = [recorder.given(*spec, state=True) for spec in specs]
            self._tiles.append((weights, [recorder.given(x.shape, tf.float32, state=True) for x in weights]))

    def _chunk(self, hidden: tf.Tensor, places: tf.Tensor) -> Tensors:
        return [tf.cast(*_gather(hidden, places), self._dtype), tf.zeros([*places.shape, hidden.shape[-1]])]

    def _score(self, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        with tracing(Options(fuse=False)):
            return self._loss.layer.score(*inputs)

    def _merge(self, *statistics: tf.Tensor) -> Tensors:
        return tf.unstack(self._loss.layer.merge(tf.stack(statistics)))

    def _differentiate(self, total: tf.Tensor, *inputs: tf.Tensor) -> Tensors:
        with tracing(Options(fuse=False)):
            inputs += (tf.fill(inputs[-1].shape, 1e-3),)  # Each token's weight.
            d_hidden, *parts = self._loss.layer.differentiate(*inputs)
        return [total + wide(d_hidden), *parts]

    def forward(self, flow: _Flow, rows: int) -> None:
        given = flow.values[self._loss.hidden]
        own = int(np.prod(given.shape[:-1]))
        tokens = own * self._plan.layout.vocab
        size, totals = chunk_size(tokens, self._plan.loss_chunk), []
        for first in range(0, tokens, size):
            places = self._recorder.exact(np.arange(first, first + size, dtype=np.int32) % own)
            targets = _ids(self._recorder, [size], self._plan.loss_tile)
            hidden, total = self._call(self._chunk, [given, places])
            scores = [self._call(self._score, [hidden, *weights, targets]) for weights, _ in self._tiles]
            normaliser, _ = self._call(self._merge, [statistics for _, statistics in scores])
            for (weights, gradients), (logits, _) in zip(self._tiles, scores, strict=True):
                inputs = [total, logits, hidden, *weights, targets, normaliser]
                total, *parts = self._call(self._differentiate, inputs)
                self._call(_accumulate, parts, gradients)
            totals.append(total)

        def joined(*totals: tf.Tensor) -> Tensors:
            return [tf.cast(tf.reshape(tf.concat(totals, 0)[:own], given.shape), given.dtype)]

        flow.add_gradient("", self._loss.hidden, *self._call(joined, totals))

    def backward(self, flow: _Flow, rows: int) -> None:
        """All done in the forward pass."""


def record_passes(recorder: Recorder, chain: Chain, plan: Plan, micros: list[Fields], rows: int) -> None:
    kinds = {Block: _Block, Lookup: _Lookup, Loss: _Loss}
    links = [kinds[type(link)](recorder, link, chain, plan) for link in chain.links if type(link) in kinds]
    for fields in micros:
        flow = _Flow(recorder, fields)
        for link in links:
            link.forward(flow, rows)
        for link in reversed(links):
            link.backward(flow, rows)


def _squares(gradient: tf.Tensor) -> Tensors:
    return [recipe_rule._squares(gradient)]


def _copy(value: tf.Tensor, target: tf.Variable) -> Tensors:
    target.assign(value)
    return []


def _clear(target: tf.Variable) -> Tensors:
    return _copy(tf.zeros_like(target), target)


@functools.cache
def _updater(kinds: tuple[str, ...]) -> functools.partial[Tensors]:
    def update(kinds: tuple[str, ...], *inputs: tf.Tensor) -> Tensors:
        weights, gradient, factors, *state = inputs
        return [recipe_rule._update(weights, gradient, dict(zip(kinds, state, strict=True)), factors)]

    return functools.partial(update, kinds)


def record_update(recorder: Recorder, chain: Chain, plan: Plan, name: str) -> None:
    layout, call = plan.layout, functools.partial(recorder.call, UPDATE)
    factors = recorder.exact(np.array([1, 1e-3, 1], np.float32))
    for _, by_rows, dtype, members in grouped(chain):
        shards = layout.vocab if by_rows else 1
        size = sum(padded(int(np.prod(x.shape)) // shards, x.shape) for x in members)
        share = padded(ceil_div(size, layout.data // shards))
        kinds = (WEIGHTS, *SLOTS[name])[dtype == tf.float32 :]
        for first in range(0, share, plan.piece):
            shape = [min(plan.piece, share - first)]
            weights, gradient = (recorder.given(shape, x, state=True) for x in (dtype, tf.float32))
            state = [recorder.given(shape, tf.float32, state=True, positive=True) for _ in kinds]
            call(_squares, [gradient])
            call(_copy, call(_updater(kinds), [weights, gradient, factors], state), [weights])
        for first in range(0, size, plan.piece):
            call(_clear, [], [recorder.given([min(plan.piece, size - first)], tf.float32, state=True)])
