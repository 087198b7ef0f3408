"""A plan with its reasons, as `mgpu plan` shows it and plan.json stores it."""

import math
from pathlib import Path

from pydantic import BaseModel, Field

from mgpu.engine.layout import Layout, Plan
from mgpu.plan import memory, scaling
from mgpu.plan.memory import StageMemory
from mgpu.plan.search import Estimate, ranked
from mgpu.units import size


class Tensor(BaseModel):
    """Something large that a model keeps in memory."""

    name: str
    description: str
    bytes: int


class RunnerUp(BaseModel):
    """A layout that was not chosen, and why."""

    layout: Layout
    reason: str


class Report(Plan):
    """A plan with what the planner expects of it."""

    fits: bool
    peak_bytes: list[int]
    """For each rank."""
    step_seconds: float
    memory_limit: int
    """Of each device's allocator. On GPUs it depends on the communicators that the layout opens."""
    needed_bytes: int
    """The smallest limit that the planner accepts for this plan."""
    stage_memory: list[StageMemory]
    offloaded_bytes: int = 0
    """The most that a rank keeps in its host's memory."""
    parameters: int
    extrapolated: bool
    """The figures are for hardware that was not measured."""
    gain: float
    """Over one such device with unlimited memory."""
    largest: list[Tensor]
    runners_up: list[RunnerUp]
    notes: list[str]
    remedies: list[str] = Field(default_factory=list)
    """If it does not fit: changes with which it does."""
    modules: list[Path] = Field(default_factory=list)
    """The user's own Python files that the model loads."""

    @property
    def recomputed(self) -> list[str]:
        """The blocks whose forward pass runs twice. Attention's scores are too small a part to count."""
        return [name for name, way in self.recompute.items() if way in ("block", "time")]

    @property
    def savings(self) -> list[str]:
        """How it stores the weights, if that is not the usual way."""
        return [
            *(["sharded weights"] if self.shard == "weights" and self.layout.data > 1 else []),
            *([f"{size(self.offloaded_bytes)} offloaded from each device"] if self.offloaded_bytes else []),
        ]

    def refusal(self) -> str:
        """What to tell the user of a plan that does not fit."""
        plan = ", ".join([str(self.layout), *self.savings])
        lines = [
            f"This does not fit in {size(self.memory_limit)} a device. "
            f"The leanest plan, {plan}, needs {size(self.needed_bytes)}. Its largest parts:",
            *(f"  {size(tensor.bytes):>10}  {tensor.name}: {tensor.description}" for tensor in self.largest),
            "It fits with any one of these:",
            *(f"  {remedy}" for remedy in self.remedies),
        ]
        return "\n".join(lines)


def _largest(estimate: Estimate) -> list[Tensor]:
    choice, problem = estimate.choice, estimate.choice.problem
    shape, links = memory.worst_shape(choice), problem.profile.links
    found = []
    if loss := problem.profile.loss:
        tokens, words = memory.logits(choice, loss)
        found.append((loss.name, f"logits [{tokens}, {words}]", tokens * words * problem.itemsize))
    for bucket in problem.profile.buckets:
        each = bucket.itemsize + 4 * bucket.trained + memory.optimizer_bytes(choice, bucket)
        role = "with its training state" if bucket.trained else "frozen"
        for name, dimensions in bucket.weights.items():
            found.append((name, f"{list(dimensions)} {role}", each * math.prod(dimensions)))
    for index, link in enumerate(links):
        if link.kind == "block":
            found.append((link.name, "stored activations", int(shape @ choice.passes(index)[0].held)))
    found.sort(key=lambda entry: -entry[2])
    return [Tensor(name=name, description=text, bytes=count) for name, text, count in found[:5] if count]


def _pays_for(loser: Estimate, winner: Estimate, key: str, value: str) -> bool:
    return getattr(loser.choice.storage, key) == value != getattr(winner.choice.storage, key)


def _why_lost(loser: Estimate, winner: Estimate) -> str:
    if not loser.fits:
        return f"needs {size(loser.needed)} a device"
    layout, chosen = loser.choice.layout, winner.choice.layout
    busy = layout.microbatches * sum(map(sum, loser.costs)) / layout.stages / loser.seconds
    causes = {
        "it has to offload the optimizer": _pays_for(loser, winner, "offload", "optimizer"),
        f"its stages work {busy:.0%} of the time": layout.stages > chosen.stages,
        "it has to gather sharded weights": _pays_for(loser, winner, "shard", "weights"),
        "it has to recompute": loser.choice.recompute.count("none") < winner.choice.recompute.count("none"),
        "it sums whole tables over its copies": layout.data // layout.vocab > chosen.data // chosen.vocab,
        "it has fewer rows in each product": loser.choice.splitter.worst_rows
        < winner.choice.splitter.worst_rows,
        "it exchanges more": True,
    }
    cause = next(text for text, true in causes.items() if true)
    return f"{loser.seconds / winner.seconds - 1:.0%} slower: {cause}"


def describe(
    estimates: list[Estimate], ranking: scaling.Ranking = ranked, batch_key: str = "batch_size"
) -> Report:
    """`ranking` is the search that gave the estimates, and `batch_key` the user's name for the batch size."""
    best, choice = estimates[0], estimates[0].choice
    problem, layout = choice.problem, choice.layout
    gain = scaling.gain(best)
    return Report(
        layout=layout,
        precision=problem.precision,
        xla=problem.xla,
        stage_of=choice.stage_of,
        recompute={link.name: way for link, way in zip(problem.profile.links, choice.recompute, strict=True)},
        shard=choice.storage.shard,
        offload=choice.storage.offload,
        offloaded_bytes=memory.offloaded(choice),
        along_time=choice.along_time,
        loss_chunk=choice.loss_chunk if problem.profile.loss else 0,
        loss_tile=problem.loss_tile,
        piece=problem.piece,
        costs=list(best.costs),
        fits=best.fits,
        peak_bytes=[best.memories[layout.place(rank)[0]].peak for rank in range(layout.ranks)],
        step_seconds=best.seconds,
        memory_limit=problem.memory,
        needed_bytes=best.needed,
        stage_memory=best.memories,
        parameters=problem.profile.parameters,
        extrapolated=problem.cores is None,
        gain=gain,
        largest=_largest(best),
        runners_up=[
            RunnerUp(layout=other.choice.layout, reason=_why_lost(other, best)) for other in estimates[1:5]
        ],
        notes=scaling.advice(best, gain, ranking, batch_key) if best.fits else [],
    )
