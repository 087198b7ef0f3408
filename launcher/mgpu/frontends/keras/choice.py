"""Choosing how far a traced step is split: by rows only, or on the engine."""

import math
from dataclasses import dataclass

from mgpu.compat.strategies import replica_of
from mgpu.errors import InputError
from mgpu.frontends.keras.batches import Batch
from mgpu.frontends.keras.director import Director
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition.blocks import RowsOnly
from mgpu.frontends.keras.partition.chain import Stored, on_the_engine
from mgpu.frontends.keras.partition.copies import on_whole_copies, weights_of
from mgpu.frontends.keras.partition.graph import Value
from mgpu.frontends.keras.partition.lowering import Step
from mgpu.frontends.keras.partition.replicas import by_replica, has_replicas
from mgpu.frontends.keras.partition.split_step import EngineWork, SplitStep
from mgpu.frontends.keras.partition.vocabulary import LARGE_TABLE
from mgpu.model import Lookup, Loss
from mgpu.plan.copies import Copies
from mgpu.recipe.settings import Parallel
from mgpu.run.checkpoints import WEIGHTS

_MANY_WEIGHTS = 1 << 22
"""From here on, sharing out the update repays the engine's extra calls."""
_VIEWS = ("Reshape", "Identity", "Input")


@dataclass(frozen=True)
class Footprint:
    """Roughly the bytes that a step needs on whole copies."""

    state: int
    """Of its weights and its optimizer."""
    total: float

    @classmethod
    def of(cls, step: Step, batch: Batch, ranks: int) -> "Footprint":
        sizes = [batch.rows / ranks, max((n for x in batch.tensors for n in x.shape[1:2]), default=1)]

        def size(x: Value) -> float:
            unknown = [index for index, n in enumerate(x.shape) if n is None] if x.shape.rank else []
            known = math.prod(filter(None, x.shape)) if x.shape.rank else 1
            return x.dtype.size * known * math.prod(sizes[min(i, 1)] for i in range(len(unknown)))

        from_batch = ir.descendants((node for node in step.nodes if not node.origin.backward), step.batch)
        tensors = [size(x) for x in from_batch if x.dtype.is_floating and x.node.type not in _VIEWS]
        replicas = ranks if has_replicas(step) else 1
        state = int(sum(map(size, weights_of(step))) / replicas)
        if not step.gradients:
            return cls(state, state + 3 * max(tensors, default=0))
        gradients = sum(size(x) for tape in step.gradients for x in tape) / replicas
        return cls(state, state + 3 * gradients + 1.5 * sum(tensors))


class Chooser:
    """Splits one traced step, as often as that is asked for."""

    def __init__(self, step: Step, batch: Batch, director: Director, pins: Parallel, xla: bool) -> None:
        """`xla` says whether a step on whole copies is compiled."""
        self.step, self._director, self._xla = step, director, xla
        self._ranks, self._memory = director.restarts.hardware.count, director.restarts.hardware.memory
        self.by_replica = has_replicas(step)
        if self.by_replica:  # Replicas can be compiled without the engine.
            pins = pins.model_copy(update={"xla": None})
        self.pinned = bool(step.gradients) and pins not in (Parallel(), Parallel(data=self._ranks))
        self.rows = {
            x for x, rows in zip(step.batch, batch.with_rows, strict=False) if rows and x.shape[0] is None
        }
        self.refuted: set[Value] = set()
        self.footprint = Footprint.of(step, batch, self._ranks)
        self.obstacle = ""
        """Why the engine cannot take the step, if it was asked to."""

    @property
    def divides(self) -> bool:
        """Whether each rank computes only a part of the batch."""
        return self.by_replica or bool(self.rows)

    def keep_whole(self) -> None:
        self.rows, self.by_replica = set(), False

    def plan_of_copies(self, description: str) -> Copies:
        step = self.step
        weights = [
            x for x, variable in step.variables.items() if variable.trainable and not replica_of(variable)
        ]
        return Copies(
            description=f"{description}, because {self.obstacle}" if self.obstacle else description,
            parameters=sum(x.shape.num_elements() or 0 for x in weights),
            peak_bytes=[int(self.footprint.total)] * self._ranks,
            memory_limit=self._memory,
            fits=self.footprint.state <= self._memory,
        )

    def whole_copies(self) -> SplitStep:
        if self.by_replica:
            return by_replica(self.step, self._ranks, self._director.variables.path, self._xla)
        return on_whole_copies(self.step, self.rows, self.refuted, self._director.variables.path, self._xla)

    def engine(self, stored: dict[str, Stored] | None = None) -> SplitStep | None:
        if has_replicas(self.step):
            self.obstacle = "its strategy mirrors the weights"
            return None
        try:
            path = self._director.variables.path
            return on_the_engine(self.step, self.rows, self.refuted, path, self._ranks, self._memory, stored)
        except RowsOnly as obstacle:
            self.obstacle = "" if stored else str(obstacle)
            return None

    @property
    def crowded(self) -> bool:
        report = self._director.restarts.report
        taken = (
            0 if self.step.gradients or report is None else max(stage.state for stage in report.stage_memory)
        )
        return self.footprint.total > (self._memory - taken) / 2

    def choose(self, name: str) -> SplitStep | None:
        """Returns None for whole copies."""
        step, director = self.step, self._director
        if not step.gradients and director.engine and (joined := self.engine(_stored(director))):
            return joined
        trained = [x for tape in step.gradients for x in tape if x in step.variables]
        many = sum(x.shape.num_elements() or 0 for x in trained) >= _MANY_WEIGHTS
        tables = any(x.shape.rank == 2 and max(x.shape) >= LARGE_TABLE for x in trained)
        split = self.engine() if self.pinned or self.crowded or many or tables else None
        if split is None and self.pinned:
            text = f"{name} needs all its weights on each device, because {self.obstacle}."
            raise InputError(f"{text} Leave out --layout and --set.")
        if split is None or self.pinned or self.crowded or many:
            return split
        assert isinstance(split.work, EngineWork)
        return split if any(isinstance(link, Lookup | Loss) for link in split.work.chain.links) else None


def _stored(director: Director) -> dict[str, Stored]:
    """What the engine's store holds for the step that it trains."""
    assert director.engine and director.restarts.report
    work = director.engine.step.work
    assert isinstance(work, EngineWork)
    locations = {x.path: x for x in director.engine.step.held if x.kind == WEIGHTS}
    found: dict[str, Stored] = {}
    for link in work.chain.links:
        block = link.name if director.restarts.report.shard == "weights" else None
        for weight in (weight for weight in link.weights if weight.path in locations):
            stored = Stored(weight, locations[weight.path], isinstance(link, Lookup | Loss), set(), block)
            found.setdefault(weight.path, stored).stages.add(director.restarts.report.stage_of[link.name])
    return found
