"""Runs a rank's program over a batch. One device is the layout with one stage and one copy."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from mgpu.comm.world import Named, World
from mgpu.engine import schedule
from mgpu.engine.chain import Chain
from mgpu.engine.feed import Batch
from mgpu.engine.layout import Plan
from mgpu.engine.lookup import LookupPasses
from mgpu.engine.loss import LossPasses, likeliest
from mgpu.engine.passes import BlockPasses, Passes, States, TotalPasses, Work
from mgpu.engine.store import Store
from mgpu.model import Block, Link, Lookup, Total


class Executor:
    def __init__(self, chain: Chain, store: Store, plan: Plan, world: World) -> None:
        layout = plan.layout
        self._chain, self._store, self._plan, self._world = chain, store, plan, world
        self._stage, _ = layout.place(world.rank)
        world.connect(
            store.groups | {layout.vocab_group(rank) for rank in range(layout.ranks)} | layout.pairs()
        )
        links = [link for link in chain.links if plan.stage_of[link.name] == self._stage]
        self._passes = {link.name: self._make(link) for link in links}
        loss = self._passes.get(chain.loss.name)
        self._loss = loss if isinstance(loss, LossPasses) else None
        self._last_reader = {name: link.name for link in chain.links for name in link.reads}
        # A weight that is tied across stages is summed last, when no stage can be waiting for a transfer.
        trained = [b for b in store.buckets if any(slot.weight.trainable for slot in b.slots)]
        self._local = [b for b in trained if all(user in self._passes for user in b.users)]
        self._tied = [b for b in trained if b not in self._local]

    def _make(self, link: Link) -> Passes:
        if isinstance(link, Block):
            return BlockPasses(link, self._chain, self._store, self._plan)
        if isinstance(link, Lookup):
            return LookupPasses(link, self._chain.dtype, self._store, self._plan, self._world)
        if isinstance(link, Total):
            return TotalPasses(link)
        return LossPasses(link, self._chain.dtype, self._store, self._plan, self._world)

    def run(self, batch: Batch, seed: float | None, states: dict[int, States] | None = None) -> float:
        """Returns this rank's share of the summed loss.

        With a `seed`, the gradient of `seed` times that sum ends in the store, summed into each own part.
        `states` has where each set of rows starts, by micro-batch, and gets where they end.
        """
        plan, world = self._plan, self._world
        program = schedule.programs(tuple(plan.costs), len(batch.micros), plan.along_time)[self._stage]
        states = {} if states is None else states
        d_states: dict[int, States] = defaultdict(dict)
        works = [
            Work(
                micro,
                micro[world.rank % plan.layout.vocab],
                seed,
                states.setdefault(rows := 0 if plan.along_time else index, {}),
                d_states[rows],
                batch.largest,
            )
            for index, micro in enumerate(batch.micros)
        ]
        arriving: dict[int, Future[Named]] = {}
        left = Counter(dict.fromkeys(self._passes, len(works)))
        for action, micro, towards in program if seed is not None else schedule.forward_only(program):
            work = works[micro]
            if action == "receive":
                arriving[micro] = world.receive(world.rank - towards * plan.layout.stride)
            elif action == "send":
                world.send(world.rank + towards * plan.layout.stride, self._leaving(work, towards))
            else:
                if micro in arriving:
                    (work.values if action == "forward" else work.gradients).update(
                        world.wait(arriving.pop(micro), "idle")
                    )
                if action == "forward":
                    self._forward(work)
                else:
                    self._backward(work, action.split("+"), left)
        for bucket in self._tied if seed is not None else []:
            world.reduce_scatter(bucket.holders, bucket.gradients, bucket.own_gradients)
        world.finish()
        return sum(float(loss) for work in works for loss in work.losses)

    def _span(self, name: str, action: str) -> AbstractContextManager[None]:
        return self._world.clock.span("compute", f"{name} {action}")

    def _forward(self, work: Work) -> None:
        for name, passes in self._passes.items():
            with self._span(name, "forward"):
                passes.forward(work)
            work.values = {key: x for key, x in work.values.items() if self._last_reader[key] != name}

    def _backward(self, work: Work, actions: list[str], left: Counter[str]) -> None:
        for name, passes in reversed(self._passes.items()):
            if "backward" in actions:
                with self._span(name, "backward"):
                    passes.backward(work)
            if "weights" in actions:
                with self._span(name, "weights"):
                    passes.weights(work)
                left[name] -= 1
                for bucket in self._local:  # Its sum travels while the remaining blocks compute.
                    if name in bucket.users and not any(left[user] for user in bucket.users):
                        self._world.reduce_scatter(bucket.holders, bucket.gradients, bucket.own_gradients)

    def _leaving(self, work: Work, towards: int) -> Named:
        """Takes out what crosses to a neighbour. A lookup of this stage still needs its own gradient."""
        source = work.values if towards > 0 else work.gradients
        return {name: source.pop(name) for name in sorted(source) if towards > 0 or name not in self._passes}

    @contextmanager
    def guessing(self, wanted: bool = True) -> Iterator[list[np.ndarray]]:
        """Collects this rank's guesses, for `likeliest`, if it holds a part of the loss."""
        guesses: list[np.ndarray] = []
        if self._loss and wanted:
            self._loss.guesses = guesses
        yield guesses
        if self._loss:
            self._loss.guesses = None

    def predict(self, batch: Batch) -> np.ndarray:
        """The likeliest id for each real target of a batch that all copies were given, in flattened order."""
        with self.guessing() as guesses:
            self.run(batch, None)
        best = likeliest([shard for shard in self._world.share(guesses) if shard])
        return best[: len(best) // self._plan.layout.vocab]
