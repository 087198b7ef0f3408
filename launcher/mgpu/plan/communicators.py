"""Ranking layouts on GPUs, where each communicator that a layout opens takes memory from the allocator."""

from collections import Counter
from dataclasses import replace

from mgpu.plan.gpu_memory import GpuMemory
from mgpu.plan.problem import Choice, Problem
from mgpu.plan.search import Estimate, best_for, ranked


def most_communicators(choice: Choice) -> int:
    """The most that one rank joins. The engine opens one for all ranks, and one for each other group."""
    layout = choice.layout
    groups: set[tuple[int, ...]] = {tuple(range(layout.ranks)), *layout.pairs()}
    groups.update(map(layout.vocab_group, range(layout.ranks)))
    for bucket in choice.problem.profile.buckets:
        shards = range(layout.vocab) if bucket.by_rows else [None]
        groups.update(layout.holders(choice.stages(bucket), shard) for shard in shards)
    memberships = Counter(rank for group in groups if len(group) > 1 for rank in group)
    return max(memberships.values(), default=0)


def ranked_within(problem: Problem, gpu: GpuMemory | None) -> list[Estimate]:
    """As `ranked`, but each estimate's problem has the allocator's limit for that estimate's layout.

    Without `gpu`, the problem's own limit holds for all.
    """
    if gpu is None:
        return ranked(problem)

    def within_its_limit(estimate: Estimate) -> Estimate:
        # A leaner plan may cut the stages elsewhere, and so need still other communicators.
        while (limit := gpu.limit(most_communicators(estimate.choice))) < estimate.choice.problem.memory:
            smaller = replace(problem, memory=limit)
            if estimate.fits and estimate.needed > limit:
                estimate = best_for(smaller, replace(estimate.choice.layout, microbatches=1))
            else:
                estimate = Estimate(replace(estimate.choice, problem=smaller))
        return estimate

    def merit(estimate: Estimate) -> tuple[bool, float]:
        lacking = estimate.needed - estimate.choice.problem.memory
        return not estimate.fits, estimate.seconds if estimate.fits else lacking

    hopeful = replace(problem, memory=gpu.limit(min(problem.devices - 1, 1)))
    return sorted(map(within_its_limit, ranked(hopeful)), key=merit)
