"""A rank's share of a script's model on the engine."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.checkpoints import WEIGHTS
from mgpu.comm.world import World
from mgpu.engine.chain import Chain
from mgpu.engine.executor import Executor
from mgpu.engine.feed import Batch, Micro
from mgpu.engine.layout import Plan
from mgpu.engine.lookup import LookupPasses
from mgpu.engine.passes import BlockPasses, Passes, TotalPasses, Work
from mgpu.engine.store import Store
from mgpu.layers.tracing import wide
from mgpu.model import Block, Link, Lookup
from mgpu.script.crew import optimise_graphs
from mgpu.script.graphs import Program
from mgpu.script.links import Sum
from mgpu.script.update import Key, Order, Rule, Update


@dataclass(frozen=True)
class Result:
    loss: float
    tally: Any
    guesses: list[np.ndarray]
    updated: bool


class _SumPasses(TotalPasses):
    def __init__(self, link: Sum, tallies: list[tf.Tensor]) -> None:
        super().__init__(link)
        self._names, self._tallies = link.tally, tallies

    def forward(self, work: Work) -> None:
        super().forward(work)
        for name in self._names:
            self._tallies.append(work.values[name])
            work.gradients |= {} if work.seed is None else {name: work.values[name]}


class _NormedLookup(LookupPasses):
    """Keras takes the norm of an embedding's gradient before it adds up the rows of repeated ids."""

    squares: Counter[str]

    def weights(self, work: Work) -> None:
        square = tf.reduce_sum(tf.square(wide(work.gradients[self._lookup.name])))
        self.squares.update({self._lookup.table.rows.path: float(square)})
        super().weights(work)


class _Evaluation(Passes):
    """A block that only runs forward."""

    def __init__(self, block: Block, chain: Chain, store: Store, plan: Plan) -> None:
        inline = block.layer.graph.inline
        if plan.xla == "blocks":
            inline = tf.function(inline, jit_compile=True, autograph=False)
        self._block = block
        self._function = tf.function(
            lambda *inputs: inline(*map(store.value, block.weights), *inputs),
            chain.input_specs(block),
            autograph=False,
        )

    def forward(self, work: Work) -> None:
        known = work.fields | work.values
        outputs = self._function(*(known[name] for name in self._block.reads))
        work.values.update(zip(self._block.writes, outputs, strict=True))


class _Executor(Executor):
    def __init__(self, chain: Chain, store: Store, plan: Plan, world: World, normed: bool) -> None:
        self.tallies: list[tf.Tensor] = []
        self.squares, self._normed = Counter[str](), normed
        super().__init__(chain, store, plan, world)

    def _make(self, link: Link) -> Passes:
        if isinstance(link, Sum):
            return _SumPasses(link, self.tallies)
        if isinstance(link, Lookup) and self._normed:
            passes = _NormedLookup(link, self._chain.dtype, self._store, self._plan, self._world)
            passes.squares = self.squares
            return passes
        if not isinstance(link, Block):
            return super()._make(link)
        if isinstance(link.layer.graph, Program):
            return _Evaluation(link, self._chain, self._store, self._plan)
        return BlockPasses(link, self._chain, self._store, self._plan, link.layer.graph.open())


class Share:
    def __init__(self, world: World, chain: Chain, plan: Plan, rule: Rule, decayed: dict[str, bool]) -> None:
        optimise_graphs(False)
        self._world, self._plan, self._store = world, plan, Store(chain, plan, world.rank)
        self._executors: list[_Executor] = []
        self._normed = rule.normed
        self.learn(chain)
        self._update = Update(self._store, world, rule, decayed, plan)

    def learn(self, chain: Chain) -> int:
        """Takes another chain over the same weights. Returns its number."""
        self._executors.append(_Executor(chain, self._store, self._plan, self._world, self._normed))
        return len(self._executors) - 1

    def load(self, key: Key, flat: np.ndarray) -> None:
        if key[1] == WEIGHTS:
            self._store.load(key[0], flat)
        self._update.load(key, flat)

    def dump(self, key: Key) -> list[tuple[int, np.ndarray]]:
        return self._update.dump(key)

    def step(self, number: int, micros: list[Micro], order: Order | None, guessing: bool) -> Result:
        executor = self._executors[number]
        executor.tallies.clear()
        executor.squares.clear()
        with executor.guessing(guessing) as guesses:
            loss = executor.run(Batch(micros, 0, 0), order.scale if order else None)
        updated = order is not None and self._update.apply(order, executor.squares)
        return Result(loss, sum(x.numpy() for x in executor.tallies), guesses, updated)
