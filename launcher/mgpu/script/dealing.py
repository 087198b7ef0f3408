"""Dealing a batch's fields out to the ranks, and putting their answers back in the batch's order."""

import numpy as np

from mgpu.data.order import scramble
from mgpu.engine.feed import Micro
from mgpu.engine.layout import Layout
from mgpu.engine.loss import likeliest
from mgpu.engine.split import ceil_div
from mgpu.model import NOISE, PADDING, Fields
from mgpu.plan.report import Report
from mgpu.script.division import TARGETS
from mgpu.script.links import SHARES


def microbatches(report: Report, planned: Fields, fields: Fields) -> int:
    """More than planned, if this batch could otherwise outgrow the memory. Attention grows as a square."""
    growth = max(x[0].size / max(planned.get(name, x)[0].size, 1) for name, x in fields.items())
    room = min((report.memory_limit - s.state) / (s.needed - s.state) for s in report.stage_memory)
    layout, (rows, before) = report.layout, (len(next(iter(x.values()))) for x in (fields, planned))
    each = ceil_div(before, layout.data * layout.microbatches) * max(room, 1) / max(growth, 1) ** 2
    needed = ceil_div(rows, layout.data * max(int(each), 1))
    return min(max(layout.microbatches, needed), ceil_div(rows, layout.data))


class Deal:
    def __init__(
        self, fields: Fields, counts: list[str | None], layout: Layout, micros: int, step: int
    ) -> None:
        self._fields, self._counts, self._layout = fields, counts, layout
        self._rows = len(next(iter(fields.values())))
        self._places = [
            np.array_split(part, layout.data) for part in np.array_split(np.arange(self._rows), micros)
        ]
        self._keys = (scramble(np.arange(self._rows), step) >> np.uint64(34)).astype(np.int64)
        self._parts = [[*map(self._part, places)] for places in self._places]

    def _part(self, place: np.ndarray) -> Fields:
        """A copy without rows works on one all the same, and counts it for nothing."""
        rows, present = slice(place[0], place[-1] + 1) if len(place) else slice(1), min(len(place), 1)
        part = {name: x[rows] for name, x in self._fields.items()} | {NOISE: self._keys[rows]}
        if TARGETS in part and not present:
            part[TARGETS] = np.full_like(part[TARGETS], PADDING)
        factors = [part[name].sum() / (self._fields[name].sum() or 1) if name else 1 for name in self._counts]
        shares = np.array([len(place) / self._rows, 1, *factors], np.float32) * present
        return part | {SHARES: np.tile(shares, (len(part[NOISE]), 1))}

    def _copies(self, rank: int) -> list[int]:
        return [self._layout.place(member)[1] for member in self._layout.vocab_group(rank)]

    def micros(self, rank: int) -> list[Micro]:
        return [[parts[copy] for copy in self._copies(rank)] for parts in self._parts]

    def matches(self, guesses: list[list[np.ndarray]]) -> np.ndarray:
        """Whether each target was the likeliest class. Each rank has guessed among its own."""
        targets = self._fields[TARGETS]
        matches, tokens = np.zeros(targets.size, np.float32), np.arange(targets.size).reshape(targets.shape)
        for group in {self._layout.vocab_group(rank) for rank, own in enumerate(guesses) if own}:
            ids = likeliest([guesses[rank] for rank in group])
            rows = np.concatenate(
                [places[copy] for places in self._places for copy in self._copies(group[0])]
            )
            real = tokens[rows][targets[rows] != PADDING]
            matches[real] = ids == targets.ravel()[real]
        return matches.reshape(targets.shape)
