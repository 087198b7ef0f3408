"""Running split steps on the ranks, and bringing the ranks back to where they were after a failure.

The script's own variables are the last snapshot. All that the ranks were sent since is in a journal, which
new ranks replay.
"""

import functools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from mgpu.cluster.restarts import Origin, Restarts
from mgpu.engine.feed import Micro
from mgpu.engine.graph_chain import SHARE
from mgpu.engine.layout import Layout, Plan
from mgpu.engine.split import ceil_div
from mgpu.frontends.keras import variables
from mgpu.frontends.keras.dealing import Deal
from mgpu.frontends.keras.partition.split_step import EngineWork, Location, Replicas, SplitStep, WholeCopies
from mgpu.frontends.keras.ranks import Ranks
from mgpu.frontends.keras.signals import Signals
from mgpu.frontends.keras.variables import Holder, Variables, key_of
from mgpu.limits import available_memory
from mgpu.model import Fields, Lookup, Loss
from mgpu.plan.planner import Planner
from mgpu.plan.report import Report

T = TypeVar("T")

_SNAPSHOT_SHARE = 0.02
"""Of the time, at most, unless the journal grows too large."""
_BYTES_A_SECOND = 5e8
"""What a snapshot is expected to fetch."""


@dataclass(eq=False)
class Resident:
    """A step that the ranks know, with what the director needs of it at every call."""

    step: SplitStep
    held: dict[int, Location]
    written: dict[int, Holder]
    """Those of the `held` variables that it changes."""
    own: set[int]
    """The variables that its graph for the script's process reads."""
    written_here: set[int]
    needs: dict[int, tuple[set[str], set[str]]] = field(default_factory=dict)
    """For each stage: the fields that it reads, and those that it reads of its whole vocabulary group."""

    @classmethod
    def of(cls, step: SplitStep) -> "Resident":
        held = {key_of(location.variable): location for location in step.held}
        written = dict.fromkeys(step.changed & held.keys(), type(step.work))
        return cls(step, held, written, {*map(id, step.handles)}, step.changed - held.keys())


class Director:
    """The ranks' one caller."""

    def __init__(
        self,
        restarts: Restarts,
        signals: Signals,
        show: Callable[[dict[str, Any]], None],
        ranks: Ranks | None,
    ) -> None:
        """`ranks` may have been started already."""
        self.restarts, self._show = restarts, show
        self.variables = Variables(self._fetch, signals.held)
        self.engine: Resident | None = None
        """The step whose chain and plan decide what the engine's store holds."""
        self.generation = 0
        """It grows whenever the ranks forget their steps."""
        self._planned_rows = 0
        self._ranks = ranks
        self._known: set[Resident] = set()
        self._elements: list[dict[str, range]] = []
        self._journal: list[Callable[[Ranks], object]] = []
        self._replayed, self._steps = True, 0
        self._room, self._due = math.inf, math.inf
        self.peak_bytes: list[int] = []
        """Of each rank, after its latest step."""

    def _start(self) -> Ranks:
        if self._ranks is None:
            self._ranks, self._replayed = Ranks(self.restarts.job, self._show), False
            self._known.clear()
        return self._ranks

    def stop(self, orderly: bool = False) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks:
            ranks.stop(orderly)

    def _do(self, action: Callable[[Ranks], T]) -> T:
        def attempt() -> T:
            try:
                ranks = self._start()
                for entry in () if self._replayed else self._journal:
                    entry(ranks)
                self._replayed = True
                return action(ranks)
            except BaseException:
                self.stop()
                raise

        return self.restarts.run(attempt, lambda: Origin(self._steps, f"step {self._steps}"))

    def _all(self, ranks: Ranks, method: str, *arguments: Any) -> list[Any]:
        return ranks.call(method, [arguments] * len(self.restarts.job.devices))

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        return self._do(lambda ranks: self._all(ranks, method, *arguments))

    def clear(self) -> None:
        """Takes all variables back, and frees the ranks' memory."""
        self.variables.refresh()
        self.variables.forget()
        self._journal, self.engine, self._room, self._due = [], None, math.inf, math.inf
        self.restarts.follow(None, None)
        self.generation += 1
        if self._known:
            self.ask("clear")
            self._known.clear()

    def shares_weights_with(self, used: Iterable[tf.Variable]) -> bool:
        return any(key_of(variable) in held for variable in used for held in self.variables.current.values())

    def adopt(self, resident: Resident, planner: Planner, report: Report, rows: int) -> None:
        """Makes a step the `engine`'s, with a plan for batches of so many rows."""
        self.engine, self._planned_rows = resident, rows
        self.restarts.follow(planner, report)

    def _plan(self, resident: Resident) -> Plan:
        work = resident.step.work
        assert self.restarts.report is not None and isinstance(work, EngineWork)
        plan = Plan(**dict(self.restarts.report))
        if work.stage_of is None:
            return plan
        return plan.model_copy(
            update={"stage_of": work.stage_of, "recompute": dict.fromkeys(work.stage_of, "none")}
        )

    def _introduce(self, ranks: Ranks, resident: Resident) -> None:
        if resident in self._known:
            return
        work = resident.step.work
        if isinstance(work, WholeCopies):
            self._all(ranks, "add_copies", id(resident), work)
            resident.needs = {0: ({*work.fields}, set())}
        elif isinstance(work, Replicas):
            ranks.call("add_copies", [(id(resident), part) for part in work.parts])
        else:
            plan = self._plan(resident)
            self._elements = self._all(ranks, "add_chain", id(resident), work, plan)
            resident.needs = {stage: _needs(work, plan, stage) for stage in range(plan.layout.stages)}
        self._known.add(resident)

    def _load(self, holder: Holder, location: Location, value: Any, ranks: Ranks) -> None:
        array = np.asarray(value)
        if holder is not EngineWork:
            count = len(self.restarts.job.devices)
            own = [array if location.rank in (None, rank) else None for rank in range(count)]
            ranks.call("load_copy", [(location.path, x) for x in own])
            return
        assert self.engine is not None
        self._introduce(ranks, self.engine)
        flat = np.ravel(array.T if location.transposed else array)
        parts = [held.get(location.path, range(0)) for held in self._elements]
        ranks.call("load", [(location.path, location.kind, x.start, flat[x.start : x.stop]) for x in parts])

    def _fetch(self, holder: Holder, location: Location) -> np.ndarray:
        if holder is not EngineWork:
            rank = location.rank or 0
            return self.ask("dump_copy", location.path, rank)[rank]
        shape = tuple(location.variable.shape)
        flat = np.empty(math.prod(shape), location.variable.dtype.as_numpy_dtype)
        for start, values in (
            part for parts in self.ask("dump", location.path, location.kind) for part in parts
        ):
            flat[start : start + len(values)] = values
        return flat.reshape(shape[::-1]).T if location.transposed else flat.reshape(shape)

    def _loading(self, holder: Holder, location: Location) -> Callable[[Ranks], None]:
        return functools.partial(self._load, holder, location, variables.read(location.variable))

    def _send_changes(self, resident: Resident) -> None:
        holder = type(resident.step.work)
        current = self.variables.current.setdefault(holder, {})
        missing = resident.held.keys() - current.keys()
        self.variables.refresh(missing)
        for key in missing:
            self._do(entry := self._loading(holder, resident.held[key]))
            self._journal.append(entry)
            self._room -= _bytes(resident.held[key])
            current[key] = resident.held[key]

    def snapshot(self) -> None:
        """Brings all variables up to date, which makes the journal's steps needless."""
        self.variables.refresh()
        held = [
            (holder, x) for holder, locations in self.variables.current.items() for x in locations.values()
        ]
        self._journal = [self._loading(holder, location) for holder, location in held]
        self._room = available_memory() / 8
        self._due = (
            time.monotonic() + max(sum(_bytes(x) for _, x in held) / _BYTES_A_SECOND, 0.1) / _SNAPSHOT_SHARE
        )

    def run(
        self,
        resident: Resident,
        values: Fields,
        supplied: list[np.ndarray],
        rows: int,
        serve: Any,
        number: int,
    ) -> list[Any]:
        """Returns the step's results, and then its update's outputs. `serve` must give the same each time.

        The ranks record a step that has a `number` in their timeline.
        """
        self._send_changes(resident)
        if self._room < 0 or not time.monotonic() < self._due < math.inf:
            self.snapshot()
        entry = functools.partial(self._step, resident, values, supplied, rows, serve, number)
        results = self._do(entry)
        if resident.written:
            self._journal.append(entry)
            self._room -= sum(x.nbytes for x in (*values.values(), *supplied))
            self._steps = max(self._steps, number)
            self.variables.changed_by(type(resident.step.work), resident.written)
        return results

    def _step(
        self,
        resident: Resident,
        values: Fields,
        supplied: list[np.ndarray],
        rows: int,
        serve: Any,
        number: int,
        ranks: Ranks,
    ) -> list[Any]:
        step, layout, micros = resident.step, Layout(len(self.restarts.job.devices)), 1
        self._introduce(ranks, resident)

        def call(parts: Iterable[list[Micro]]) -> tuple[list[Any], list[Any]]:
            answers = ranks.call("step", [(id(resident), x, supplied, number) for x in parts], serve)
            self.peak_bytes = [answer.peak_bytes for answer in answers]
            return [answer.results for answer in answers], answers[0].outputs

        if isinstance(step.work, Replicas):
            results, _ = call([[{name: values[name] for name in part.fields}]] for part in step.work.parts)
            found = {name: x for (own,) in results for name, x in own.items()}
            return [found[name] for name in step.results]
        if isinstance(step.work, EngineWork):
            assert self.restarts.report is not None
            layout = self.restarts.report.layout
            if step.work.chain.separable:  # A larger batch than was planned for gets more micro-batches.
                most_rows = layout.data * ceil_div(self._planned_rows, layout.data * layout.microbatches)
                micros = min(max(layout.microbatches, ceil_div(rows, most_rows)), ceil_div(rows, layout.data))
        deal = Deal(step.fields, values, rows, layout, micros)
        results, outputs = call(
            deal.micros(r, *resident.needs[layout.place(r)[0]]) for r in range(layout.ranks)
        )
        return [*deal.join(step.results, results), *outputs]


def _bytes(location: Location) -> int:
    return location.variable.shape.num_elements() * location.variable.dtype.size


def _needs(work: EngineWork, plan: Plan, stage: int) -> tuple[set[str], set[str]]:
    links = [link for link in work.chain.links if plan.stage_of[link.name] == stage]
    shared = {link.ids for link in links if isinstance(link, Lookup)}
    shared |= {
        name for link in links if isinstance(link, Loss) for name in (link.targets, link.scales) if name
    }
    return {
        SHARE,
        *shared,
        *(name for link in links for name in link.reads if name in work.chain.fields),
    }, shared
