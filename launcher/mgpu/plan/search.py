"""The search for the fastest way to run that fits in memory."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mgpu.engine import schedule
from mgpu.engine.layout import Cost, Layout
from mgpu.engine.split import chunk_size
from mgpu.plan import layouts, memory, speed
from mgpu.plan.problem import Choice, Problem, Storage
from mgpu.recipe.settings import Recompute

_CHUNKS = (4096, 2048, 1024, 512, 256, 128, 64)


@dataclass(frozen=True)
class Estimate:
    """The time and the memory of a choice."""

    choice: Choice

    @functools.cached_property
    def costs(self) -> tuple[Cost, ...]:
        return speed.stage_costs(self.choice)

    @functools.cached_property
    def least_seconds(self) -> float:
        """A quick lower bound: each stage starts after those before it, and then never idles."""
        starts = itertools.accumulate((cost.forward for cost in self.costs), initial=0.0)
        ends = (
            start + self.choice.layout.microbatches * sum(cost)
            for start, cost in zip(starts, self.costs, strict=False)
        )
        return speed.step_seconds(self.choice, max(ends))

    @functools.cached_property
    def seconds(self) -> float:
        lines = schedule.timeline(self.costs, self.choice.layout.microbatches, self.choice.along_time)
        return speed.step_seconds(self.choice, schedule.duration(lines))

    @functools.cached_property
    def memories(self) -> list[memory.StageMemory]:
        """For each stage."""
        programs = schedule.programs(self.costs, self.choice.layout.microbatches, self.choice.along_time)
        return [memory.estimate(self.choice, stage, program) for stage, program in enumerate(programs)]

    @functools.cached_property
    def least_needed(self) -> int:
        """A quick lower bound, from the first stage alone and without a simulation of the schedule."""
        layout = self.choice.layout
        ahead = layout.microbatches if self.choice.along_time else min(layout.stages, layout.microbatches)
        program = [schedule.Instruction("forward", micro) for micro in range(ahead)]
        if layout.stages == 1:
            program.append(schedule.Instruction("backward+weights", 0))
        return memory.estimate(self.choice, 0, program).needed

    @property
    def needed(self) -> int:
        return max(stage.needed for stage in self.memories)

    @property
    def fits(self) -> bool:
        limit = self.choice.problem.memory
        return self.least_needed <= limit and self.needed <= limit


def _balanced(weights: np.ndarray, parts: int) -> tuple[int, ...]:
    """The starts of the `parts` runs whose sums are most even, the largest first of all."""
    sums = np.concatenate([[0], np.cumsum(weights / weights.sum())])
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    for _ in range(parts):
        best = {
            end: min(
                (score + (sums[end] - sums[i]) ** 8, (*starts, i))
                for i, (score, starts) in best.items()
                if i < end
            )
            for end in range(min(best) + 1, len(sums))
        }
    return best[len(weights)][1]


def _cuts(problem: Problem, layout: Layout) -> set[tuple[int, ...]]:
    """Cuts that balance time, memory, and blends of the two."""
    links = problem.profile.links
    whole = replace(Choice.placed(problem, layout, (0,), Storage()), loss_chunk=_CHUNKS[2])
    seconds = speed.link_seconds(whole).sum(axis=1)
    state = np.zeros(len(links))
    for bucket, elements, holders, _ in whole.buckets(0):
        each = 8 + 8 / holders if bucket.trained else bucket.itemsize
        state += [elements * each if link.name in bucket.users else 0 for link in links]
    shape = memory.worst_shape(whole)
    total = state + np.array([shape @ link.passes["none"][0].held if link.passes else 0 for link in links])
    blends = [seconds, seconds / seconds.sum() + total / total.sum(), total, state + 1]
    return {_balanced(weights, layout.stages) for weights in blends}


def _recomputations(problem: Problem) -> list[tuple[Recompute, ...]]:
    """Nothing, attention's scores, or the first few blocks, whose activations wait longest, in either way."""
    links, pin = problem.profile.links, problem.pins.recompute

    def policy(way: Recompute, count: int) -> tuple[Recompute, ...]:
        return tuple(way if i < count and way in link.passes else "none" for i, link in enumerate(links))

    if pin:
        return [policy(pin, len(links))]
    ends = [i + 1 for i, link in enumerate(links) if "time" in link.passes] or [len(links) - 2]
    counts = {ends[len(ends) // 2 - 1], ends[max(len(ends) - 2, 0)], ends[-1], len(links)}
    ways: tuple[Recompute, ...] = ("none", "block", "time")
    policies = {policy("attention", len(links)), *(policy(way, count) for way in ways for count in counts)}
    return sorted(policies, key=lambda p: (-p.count("none"), p))


def _candidates(placements: list[Choice]) -> Iterator[list[Estimate]]:
    """Families that differ only in their loss chunk, largest first."""
    problem, layout = placements[0].problem, placements[0].layout
    for (divided, along_time), placement, policy in itertools.product(
        layouts.with_microbatches(problem, layout), placements, _recomputations(problem)
    ):
        choice = replace(placement, layout=divided, along_time=along_time, recompute=policy)
        loss = problem.profile.loss
        tokens = round(memory.worst_shape(choice) @ loss.ids) * layout.vocab if loss else 0
        # The size that the worst batch's chunks really get, so that no smaller batch has larger ones.
        limits = [problem.pins.loss_chunk] if problem.pins.loss_chunk else _CHUNKS
        chunks = {chunk_size(tokens, limit) for limit in limits}
        yield [Estimate(replace(choice, loss_chunk=chunk)) for chunk in sorted(chunks, reverse=True)]


def _placements(problem: Problem, layout: Layout) -> list[list[Choice]]:
    """For each way to store the weights, the ways to cut the stages. An offload needs room on the host."""
    cuts = sorted(_cuts(problem, layout))
    found = [
        [Choice.placed(problem, layout, starts, storage) for starts in cuts]
        for storage in layouts.storages(problem, layout)
    ]
    if not problem.pins.offload:
        found = [[x for x in choices if memory.offloaded(x) <= problem.host_memory] for choices in found]
    return [choices for choices in found if choices]


def _state(choice: Choice) -> int:
    return max(sum(memory.state(choice, stage)) for stage in range(choice.layout.stages))


def _fastest(problem: Problem, storages: list[list[Choice]]) -> Estimate | None:
    best: Estimate | None = None
    for placements in storages:
        if not (possible := [choice for choice in placements if _state(choice) < problem.memory]):
            continue
        memory_decided = len(possible) < len(placements)
        for family in sorted(_candidates(possible), key=lambda family: family[0].least_seconds):
            if best and family[0].least_seconds >= best.seconds:
                break
            found = next(estimate for estimate in family if estimate.fits) if family[-1].fits else None
            memory_decided |= found is not family[0]
            if found and (best is None or found.seconds < best.seconds):
                best = found
        if not memory_decided:  # The remaining storages only save memory, and take longer.
            break
    return best


def _leanest(storages: list[list[Choice]]) -> Estimate:
    leanest: Estimate | None = None
    # An offload changes nothing else, and where there is one it comes last.
    by_sharding = {placements[0].storage.shard: placements for placements in storages}
    for placement in sorted(itertools.chain(*by_sharding.values()), key=_state):
        if leanest and _state(placement) >= leanest.needed:
            break
        for estimate in sorted((x[-1] for x in _candidates([placement])), key=lambda x: x.least_needed):
            if leanest and estimate.least_needed >= leanest.needed:
                break
            if leanest is None or estimate.needed < leanest.needed:
                leanest = estimate
    assert leanest is not None
    return leanest


def best_for(problem: Problem, layout: Layout) -> Estimate:
    """The fastest estimate that fits, or else the one that needs least memory."""
    storages = _placements(problem, layout)
    return _fastest(problem, storages) or _leanest(storages)


def ranked(problem: Problem) -> list[Estimate]:
    """The best of each allowed layout: those that fit by speed, then the others by their need."""

    def merit(estimate: Estimate) -> tuple[bool, float]:
        return not estimate.fits, estimate.seconds if estimate.fits else estimate.needed

    def placed(layout: Layout) -> Estimate:
        return min((best_for(problem, order) for order in layouts.orders(problem, layout)), key=merit)

    return sorted(map(placed, layouts.allowed(problem)), key=merit)
