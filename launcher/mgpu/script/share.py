"""A rank's share of a script's model on the engine."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.comm.world import World
from mgpu.engine.backward_split import BlockGraph
from mgpu.engine.executor import Executor
from mgpu.engine.fast_call import FastCall
from mgpu.engine.feed import Batch, Micro
from mgpu.engine.flat_params import FlatParams
from mgpu.engine.layout import Plan
from mgpu.engine.lookup import LookupPasses
from mgpu.engine.passes import BlockPasses, Passes, TotalPasses, Work
from mgpu.layers.tracing import wide
from mgpu.model import Block, Fields, Link, Lookup
from mgpu.run.checkpoints import WEIGHTS
from mgpu.script.crew import optimise_graphs
from mgpu.script.graphs import Program
from mgpu.script.links import KerasChain, Sum
from mgpu.script.rule import Key, Order, Rule
from mgpu.script.update import Slices, Update


@dataclass(frozen=True)
class Result:
    loss: float
    tally: Any
    guesses: list[np.ndarray]
    updated: bool


@dataclass
class _Notes:
    """What a step leaves besides its loss and dense gradients."""

    tallies: list[tf.Tensor] = field(default_factory=list)
    slices: Slices = field(default_factory=dict)

    def add_slices(self, path: str, ids: Any, rows: tf.Tensor) -> None:
        self.slices.setdefault(path, []).append((np.asarray(ids), wide(rows).numpy()))


class _SumPasses(TotalPasses):
    def __init__(self, link: Sum, notes: _Notes) -> None:
        super().__init__(link)
        self._names, self._notes = link.tally, notes

    def forward(self, work: Work) -> None:
        super().forward(work)
        for name in self._names:
            self._notes.tallies.append(work.values[name])
            work.gradients[name] = work.values[name]  # Its block asks for one, and ignores it.


class _SparseLookup(LookupPasses):
    def __init__(self, notes: _Notes, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._notes = notes

    def accumulate(self, gradients: tf.Tensor, indices: dict[str, Any]) -> None:
        places = np.flatnonzero(indices["rows"] >= 0)
        if len(places):
            ids = indices["rows"][places] + self._rows.start
            self._notes.add_slices(self._lookup.table.rows.path, ids, tf.gather(gradients, places))


class _SparseBlock(BlockPasses):
    """Takes sparse gradients from before the operation that makes them dense."""

    def __init__(self, notes: _Notes, block: Block, chain: KerasChain, store: FlatParams, plan: Plan) -> None:
        trace: BlockGraph = block.layer.graph.open()
        pairs = [(w.path, d) for w, d in zip(block.weights, trace.d_weights, strict=True)]
        sparse = {path: d.op.inputs for path, d in pairs if path in chain.sparse and d is not None}
        trace = replace(
            trace,
            d_inputs=[*trace.d_inputs, *(x for rows, ids, _ in sparse.values() for x in (ids, rows))],
            d_weights=[None if path in sparse else d for path, d in pairs],
        )
        super().__init__(block, chain, store, plan, trace)
        self._notes, self._paths = notes, list(sparse)

    def backward(self, work: Work) -> None:
        super().backward(work)
        found = work.d_states.pop(self._block.name)
        for path, ids, rows in zip(self._paths, found[::2], found[1::2], strict=True):
            self._notes.add_slices(path, ids, rows)


class _Evaluation:
    """A block that only runs forward."""

    def __init__(self, block: Block, chain: KerasChain, store: FlatParams, plan: Plan) -> None:
        inline = block.layer.graph.inline
        if plan.xla == "blocks":
            inline = tf.function(inline, jit_compile=True, autograph=False)
        self._block = block
        self._function = FastCall(
            lambda *inputs: inline(*map(store.value, block.weights), *inputs), chain.input_specs(block)
        )

    def prepare(self, micro: Micro, own: Fields, keep_padding: bool) -> dict[str, Any]:
        return {}

    def forward(self, work: Work) -> None:
        known = work.fields | work.values
        outputs = self._function(*(known[name] for name in self._block.reads))
        work.values.update(zip(self._block.writes, outputs, strict=True))

    def backward(self, work: Work) -> None:
        """An evaluation takes no gradient."""

    weights = backward


class _Executor(Executor):
    _chain: KerasChain

    def __init__(self, chain: KerasChain, store: FlatParams, plan: Plan, world: World) -> None:
        self.notes = _Notes()
        super().__init__(chain, store, plan, world)
        self._local, self._tied = (
            [bucket for bucket in buckets if not chain.sparse.issuperset(s.weight.path for s in bucket.slots)]
            for buckets in (self._local, self._tied)
        )

    def _make(self, link: Link) -> Passes:
        chain, store, plan = self._chain, self._store, self._plan
        match link:
            case Sum():
                return _SumPasses(link, self.notes)
            case Lookup():
                return _SparseLookup(self.notes, link, chain.dtype, store, plan, self._world)
            case Block() if isinstance(link.layer.graph, Program):
                return _Evaluation(link, chain, store, plan)
            case Block():
                return _SparseBlock(self.notes, link, chain, store, plan)
        return super()._make(link)


class Share:
    def __init__(
        self, world: World, chain: KerasChain, plan: Plan, rule: Rule, decayed: dict[str, bool]
    ) -> None:
        optimise_graphs(False)
        self._world, self._plan, self._store = world, plan, FlatParams(chain, plan, world.rank)
        self._executors: list[_Executor] = []
        self.learn(chain)
        self._update = Update(self._store, world, plan, rule, decayed, chain.sparse)

    def learn(self, chain: KerasChain) -> int:
        """Takes another chain over the same weights. Returns its number."""
        self._executors.append(_Executor(chain, self._store, self._plan, self._world))
        return len(self._executors) - 1

    def load(self, key: Key, flat: np.ndarray) -> None:
        if key[1] == WEIGHTS:
            self._store.load(key[0], flat)
        self._update.load(key, flat)

    def dump(self, key: Key) -> list[tuple[int, np.ndarray]]:
        return self._update.dump(key)

    def step(self, number: int, micros: list[Micro], order: Order | None, guessing: bool) -> Result:
        executor = self._executors[number]
        notes = executor.notes
        notes.tallies, notes.slices = [], {}
        with executor.guessing(guessing) as guesses:
            loss = executor.run(Batch(micros, 0, 0), order.scale if order else None)
        updated = order is not None and self._update.apply(order, notes.slices)
        return Result(loss, sum(x.numpy() for x in notes.tallies), guesses, updated)
