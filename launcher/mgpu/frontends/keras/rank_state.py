"""What a rank holds for a script, and the methods that the script's process calls."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.comm.world import World
from mgpu.engine.collectives import Collectives
from mgpu.engine.executor import Executor
from mgpu.engine.feed import Batch, Micro
from mgpu.engine.flat_params import FlatParams
from mgpu.engine.graph_chain import SHARE
from mgpu.engine.layout import Plan
from mgpu.engine.program import Program
from mgpu.engine.subgraphs import Part, Subgraphs
from mgpu.engine.timeline import Timeline, peak_bytes, reset_peak
from mgpu.engine.traced_rule import TracedRule
from mgpu.frontends.keras.partition.split_step import EngineWork, WholeCopies
from mgpu.frontends.keras.wire import StepAnswer
from mgpu.plan.calibrate import measure
from mgpu.plan.profile import Rates
from mgpu.run.checkpoints import WEIGHTS

Results = tuple[list[dict[str, np.ndarray]], list[np.ndarray]]
"""Those of each micro-batch, and the update's outputs."""


class RankState:
    """Whole copies of variables for steps that are split by rows only, and the engine's store for others."""

    def __init__(
        self, world: World, callback: Callable[[int, list[Any]], list[Any]], timeline: Timeline
    ) -> None:
        self._world, self._callback, self._timeline = world, callback, timeline
        self.waited = 0.0
        """The seconds for which this rank has waited for the present order."""
        self.clear()

    def clear(self) -> None:
        self._copies: dict[str, tf.Variable] = {}
        self._steps: dict[int, Callable[[list[Micro], list[np.ndarray]], Results]] = {}
        self._store: Any = None
        self._rule: Any = None
        gc.collect()  # Traced functions refer back to their owners, and would keep their device memory.
        reset_peak()  # What follows has a plan of its own.

    def rates(self, precision: str) -> Rates | None:
        return measure(tf.as_dtype(precision)) if self._world.rank == 0 else None

    def add_copies(self, key: int, work: WholeCopies) -> None:
        everyone, copies = tuple(range(self._world.size)), self._copies
        self._world.connect([everyone])
        graph, (handles, inputs, outputs) = work.graph.open()
        program = Program(
            Subgraphs(graph, handles),
            Part(inputs, outputs),
            lambda: [copies[name].handle for name in work.variables],
            Collectives(self._world, everyone, self._callback),
            work.xla,
        )

        def step(micros: list[Micro], _: list[np.ndarray]) -> Results:
            ((fields,),) = micros
            with self._world.clock.span("compute", "step"):
                values = program(*[fields[name] for name in work.fields])
                return [{name: x.numpy() for name, x in zip(work.results, values, strict=False)}], []

        self._steps[key] = step

    def add_chain(self, key: int, work: EngineWork, plan: Plan) -> dict[str, range]:
        """The first chain decides what the store holds. Returns this rank's elements of each weight."""
        world, layout = self._world, plan.layout
        world.connect(layout.holders((stage,), None) for stage in range(layout.stages))
        collectives = Collectives(world, layout.holders(layout.place(world.rank)[:1], None), self._callback)
        self._store = self._store or FlatParams(work.chain, plan, world.rank)
        executor = Executor(work.chain, self._store, plan, world, collectives)
        if work.update:
            self._rule = TracedRule(work.update, self._store, world, plan, collectives)

        def step(micros: list[Micro], supplied: list[np.ndarray]) -> Results:
            found = executor.results(Batch(micros, 0, 0), 1.0 if work.update else None)
            results = [{name: x.numpy() for name, x in micro.items()} for micro in found]
            if not work.update:
                return results, []
            own = [{name: micro.pop(name) for name in work.results if name in micro} for micro in results]
            present = [micro[world.rank % layout.vocab][SHARE] > 0 for micro in micros]
            parts = world.share([micro if real else {} for micro, real in zip(own, present, strict=True)])
            in_order = layout.in_batch_order(parts)
            joined = [
                how.join([x[name] for x in in_order if name in x]) for name, how in work.results.items()
            ]
            with world.clock.span("compute", "update"):
                return results, [x.numpy() for x in self._rule.apply([*joined, *supplied])]

        self._steps[key] = step
        return self._store.held()

    def step(self, key: int, micros: list[Micro], supplied: list[np.ndarray], number: int) -> StepAnswer:
        """A training step has a `number`, and any other 0."""
        with self._timeline.step(number, waited=self.waited) if number else nullcontext():
            return StepAnswer(*self._steps[key](micros, supplied), peak_bytes())

    def load_copy(self, name: str, value: np.ndarray | None) -> None:
        """None is for another replica's variable."""
        if value is None:
            return
        if name in self._copies:
            self._copies[name].assign(value)
        else:
            self._copies[name] = tf.Variable(value)

    def dump_copy(self, name: str, rank: int) -> np.ndarray | None:
        return self._copies[name].numpy() if self._world.rank == rank else None

    def load(self, path: str, kind: str, start: int, flat: np.ndarray) -> None:
        """`flat` has the elements that this rank holds of the weight, from `start` on."""
        if len(flat) and kind == WEIGHTS:
            self._store.load(path, flat)
        if len(flat) and self._rule:
            self._rule.assign(path, kind, start, flat)

    def dump(self, path: str, kind: str) -> list[tuple[int, np.ndarray]]:
        return self._rule.dump(path, kind)
