"""Runs a rank's program over a batch. One device is the layout with one stage and one copy."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
import tensorflow as tf

from mgpu.comm.world import Named, World
from mgpu.engine import schedule, transfers
from mgpu.engine.chain import Chain
from mgpu.engine.feed import Batch
from mgpu.engine.flat_params import FlatParams
from mgpu.engine.graph_chain import GraphBlock
from mgpu.engine.layout import Plan
from mgpu.engine.lookup import LookupPasses
from mgpu.engine.loss import GUESSES, LossPasses
from mgpu.engine.passes import BlockPasses, Indices, Passes, States, TotalPasses, Work, total_of, zero
from mgpu.engine.program import Perform
from mgpu.engine.recording import on_host
from mgpu.engine.sharding import Buckets, Shards
from mgpu.model import NOISE, Block, Fields, Link, Lookup, Loss, Total


class Inputs(TypedDict):
    """All that differs from one step to the next, as nested arrays and tensors."""

    fields: list[Fields]
    indices: list[dict[str, Indices]]
    """Both lists have an entry for each micro-batch."""
    states: dict[int, States]
    """Where each set of rows starts."""
    loss_scale: list[Any]
    """Empty if no gradient is taken."""


class Executor:
    """Follows one rank's instructions for the links of its stage."""

    def __init__(
        self, chain: Chain, store: FlatParams, plan: Plan, world: World, perform: Perform = lambda tasks: []
    ) -> None:
        """`perform` carries out the collectives inside a script's blocks."""
        layout, self._perform = plan.layout, perform
        self._chain, self._store, self._plan, self._world = chain, store, plan, world
        self._stage, _ = layout.place(world.rank)
        world.connect(
            store.groups | {layout.vocab_group(rank) for rank in range(layout.ranks)} | layout.pairs()
        )
        links = [link for link in chain.links if plan.stage_of[link.name] == self._stage]
        self._shards = Shards(world)
        self._passes = {link.name: self._make(link) for link in links}
        self._blocks = [link for link in links if isinstance(link, Block | GraphBlock)]
        self._read = {name for block in self._blocks for name in block.reads if name in chain.fields}
        self._last_reader = {name: link.name for link in chain.links for name in link.reads}
        # A weight that is tied across stages is summed last, when no stage can be waiting for a transfer.
        self._local = [b for b in store.trained if all(user in self._passes for user in b.users)]
        self._tied = [b for b in store.trained if b not in self._local]
        self._arriving: dict[int, Future[Named]] = {}
        self._crossing = functools.cache(self._names_crossing)
        self._initial_states = functools.lru_cache(1)(self._make_initial_states)

    def _make(self, link: Link) -> Passes:
        if isinstance(link, Lookup):
            return LookupPasses(link, self._chain, self._store, self._plan, self._world)
        if isinstance(link, Total):
            return TotalPasses(link)
        if isinstance(link, Loss):
            return LossPasses(link, self._chain, self._store, self._plan, self._world)
        return BlockPasses(link, self._chain, self._store, self._plan, self._perform, self._shards)

    def _make_initial_states(self, rows: int) -> States:
        carrying = [block for block in self._blocks if block.carries_state]
        return {block.name: list(block.layer.initial_state(rows)) for block in carrying}

    def _own(self, batch: Batch) -> list[Fields]:
        return [micro[self._world.rank % self._plan.layout.vocab] for micro in batch.micros]

    def prepared(self, batch: Batch) -> Batch:
        """The batch with its `indices`. This needs no device, so it can be done ahead, on another thread."""
        if batch.indices is not None:
            return batch
        indices = [
            {name: link.prepare(micro, fields, batch.keep_padding) for name, link in self._passes.items()}
            for micro, fields in zip(batch.micros, self._own(batch), strict=True)
        ]
        return replace(batch, indices=indices)

    def inputs(self, batch: Batch, loss_scale: float | None, states: dict[int, States]) -> Inputs:
        """Rows start from `states` if the batch continues the one before."""
        own = self._own(batch)
        row_sets = own[:1] if self._plan.along_time else own
        if not (batch.continues and states):
            states = {index: self._initial_states(len(x.get(NOISE, ()))) for index, x in enumerate(row_sets)}
        return {
            "fields": [{name: fields[name] for name in self._read} for fields in own],
            "indices": self.prepared(batch).indices or [],
            "states": states,
            "loss_scale": [] if loss_scale is None else [np.array(loss_scale, np.float32)],
        }

    def results(self, batch: Batch, loss_scale: float | None) -> list[Named]:
        """`queue`, for a batch that stands alone. Returns what leaves the chain here, by micro-batch."""
        return [work.results for work in self._run(self.inputs(batch, loss_scale, {}))[0]]

    def queue(self, inputs: Inputs) -> tuple[tf.Tensor, dict[int, States]]:
        """Returns this rank's share of the summed loss, and the states where each set of rows ends.

        With a loss scale, the gradient of the scaled sum ends in the store, summed into each own part.
        """
        works, states = self._run(inputs)
        return total_of([loss for work in works for loss in work.losses] or [zero()]), states

    def _run(self, inputs: Inputs) -> tuple[list[Work], dict[int, States]]:
        plan, loss_scale = self._plan, next(iter(inputs["loss_scale"]), None)
        program = schedule.programs(tuple(plan.costs), len(inputs["fields"]), plan.along_time)[self._stage]
        states = {rows: dict(start) for rows, start in inputs["states"].items()}
        d_states: dict[int, States] = defaultdict(dict)
        works = []
        for micro, (fields, indices) in enumerate(zip(inputs["fields"], inputs["indices"], strict=True)):
            rows = 0 if plan.along_time else micro
            works.append(Work(fields, indices, loss_scale, states[rows], d_states[rows]))
        expected: set[int] = set()
        left = Counter(dict.fromkeys(self._passes, len(works)))
        if loss_scale is None:
            program = schedule.forward_only(program)
        if plan.shard == "weights":
            self._shards.expect(self._needs(program, training=loss_scale is not None))
        for action, micro, towards in program:
            work = works[micro]
            if action == "receive":
                on_host(functools.partial(self._receive, micro, towards))
                expected.add(micro)
            elif action == "send":
                self._send(work, towards)
            else:
                if micro in expected:
                    expected.remove(micro)
                    self._take_arrival(work, micro, action == "forward")
                if action == "forward":
                    self._forward(work)
                else:
                    self._backward(work, action.split("+"), left)
        for bucket in self._tied if loss_scale is not None else []:
            transfers.sum_gradients(self._world, bucket)
        transfers.finish(self._world)
        return works, states

    def _needs(self, program: list[schedule.Instruction], training: bool) -> Iterator[Buckets]:
        """The sharded buckets that each pass will gather, in the order in which the passes run."""
        blocks = [passes for passes in self._passes.values() if isinstance(passes, BlockPasses)]
        for action, _, _ in program:
            for block in blocks if action == "forward" else reversed(blocks):
                for index in schedule.PASSES.get(action, ()):
                    yield block.needs(index, training)

    def _span(self, name: str, action: str) -> AbstractContextManager[None]:
        return self._world.clock.span("compute", f"{name} {action}")

    def _forward(self, work: Work) -> None:
        for name, passes in self._passes.items():
            with self._span(name, "forward"):
                passes.forward(work)
            self._take_results(work, work.values)
            work.values = {
                key: x for key, x in work.values.items() if self._last_reader.get(key, name) != name
            }

    def _take_results(self, work: Work, source: Named) -> None:
        for name in self._chain.results.intersection(source):
            work.results[name] = source.pop(name)

    def _backward(self, work: Work, actions: list[str], left: Counter[str]) -> None:
        for name, passes in reversed(self._passes.items()):
            if "backward" in actions:
                with self._span(name, "backward"):
                    passes.backward(work)
                self._take_results(work, work.gradients)
            if "weights" in actions:
                with self._span(name, "weights"):
                    passes.weights(work)
                left[name] -= 1
                if self._world.size > 1:  # A replayed graph holds its inputs until it ends, so it ends here.
                    on_host(lambda: None)
                for bucket in self._local:  # Its sum travels while the remaining blocks compute.
                    if name in bucket.users and not any(left[user] for user in bucket.users):
                        transfers.sum_gradients(self._world, bucket)
        self._shards.settle()

    def _peer(self, towards: int) -> int:
        return self._world.rank + towards * self._plan.layout.stride

    def _names_crossing(self, stage: int, forward: bool) -> list[str]:
        """The tensors that enter this stage from the one before, or the gradients that go back."""
        chain, stage_of = self._chain, self._plan.stage_of
        before = [link for link in chain.links if stage_of[link.name] < stage]
        after = chain.links[len(before) :]
        if forward:
            written, read = [link.writes for link in before], [link.reads for link in after]
        else:
            written, read = [*map(chain.gradient_writes, after)], [*map(chain.gradient_reads, before)]
        return sorted(set().union(*written) & set().union(*read))

    def _send(self, work: Work, towards: int) -> None:
        source = work.values if towards > 0 else work.gradients
        names = self._crossing(self._stage + 1 if towards > 0 else self._stage, towards > 0)

        def send(*tensors: tf.Tensor) -> None:
            self._world.send(self._peer(towards), dict(zip(names, tensors, strict=True)))

        on_host(send, *(source.pop(name) for name in names))

    def _receive(self, micro: int, towards: int) -> None:
        self._arriving[micro] = self._world.receive(self._peer(-towards))

    def _take_arrival(self, work: Work, micro: int, forward: bool) -> None:
        names = self._crossing(self._stage if forward else self._stage + 1, forward)

        def wait() -> list[tf.Tensor]:
            arrived = self._world.wait(self._arriving.pop(micro), "idle")
            return [arrived[name] for name in names]

        tensors = on_host(wait, results=[self._chain.specs[name] for name in names])
        (work.values if forward else work.gradients).update(zip(names, tensors, strict=True))

    def predict(self, batch: Batch) -> np.ndarray:
        """The likeliest id for each real target of a batch that all copies were given, in flattened order."""
        batch = self.prepared(batch)
        for indices in (x for micro in batch.indices or () for x in micro.values() if "chunks" in x):
            indices["guessing"] = True
        (results,) = self.results(batch, None)
        found = self._world.share(results[GUESSES].numpy() if results else None)
        return next(ids for ids in found if ids is not None)
