"""What a transfer costs on top when its ranks are on different hosts, whose ranks share one link."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mgpu.engine.layout import Layout
from mgpu.plan.problem import Problem

# Assumed, not measured.
_ATTAINED, _LATENCY_SECONDS = 0.7, 2e-4


class LinkCost(NamedTuple):
    """The seconds that the network adds to each transfer, and to each byte."""

    latency: float = 0
    byte: float = 0

    def seconds(self, transfers: float, whole_bytes: float) -> float:
        return transfers * self.latency + whole_bytes * self.byte


def _link(problem: Problem, groups: Iterable[tuple[int, ...]], collective: bool = True) -> LinkCost:
    """The cost when all these groups transfer at once. The busiest host decides."""
    host_of = [host for host, count in enumerate(problem.hosts) for _ in range(count)]
    if not host_of:
        return LinkCost()
    leaving = [0.0] * len(problem.hosts)
    for group in groups:
        # The planner also asks about other device counts, which fill further hosts like these.
        laps = (divmod(rank, len(host_of)) for rank in group)
        members, size = Counter((lap, host_of[rank]) for lap, rank in laps), len(group)
        for (lap, host), own in members.items():
            if own < size and lap == 0:
                # CPU ranks exchange with every peer. NCCL's ring leaves each host once.
                shares = own * (size - own) if problem.cores else size - 1
                leaving[host] += shares / size if collective else 1
    if not any(leaving):
        return LinkCost()
    return LinkCost(_LATENCY_SECONDS, max(leaving) * 1e-9 / (_ATTAINED * problem.network_gbps))


def between_shards(problem: Problem, layout: Layout) -> LinkCost:
    return _link(problem, map(layout.vocab_group, range(0, layout.ranks, layout.vocab)))


@functools.lru_cache(1024)
def between_stages(problem: Problem, layout: Layout, later: int) -> LinkCost:
    pairs = (pair for pair in layout.pairs() if layout.place(pair[1])[0] == later)
    return _link(problem, pairs, collective=False)


@functools.lru_cache(1024)
def between_holders(problem: Problem, layout: Layout, stages: tuple[int, ...], by_rows: bool) -> LinkCost:
    return _link(problem, (layout.holders(stages, i) for i in (range(layout.vocab) if by_rows else [None])))
