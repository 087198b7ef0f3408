"""Finds the races between NCCL's transfers and TensorFlow's work in one process's trace.

The null GPU runs nothing, so what counts is the order that CUDA guarantees: within a stream, through an
event, and through a wait of the host. The trace has a line for each of these calls. Numbers are hexadecimal,
and the stream `all` is the whole context.

    work STREAM NAME ADDRESS...             a kernel, copy, download or fill, with its addresses
    transfer STREAM NAME ADDRESS:BYTES...   a call of NCCL, with the memory that it reads or writes
    record STREAM EVENT
    wait STREAM EVENT                       with the stream `host`, the host has seen the event reached
    synchronize STREAM                      the host has waited for it
    mark queued KIND                        `World` was given its next transfer (see marks.py)
    mark finished NUMBER                    `World.finish` has returned for the transfers up to this one
    mark freed NUMBER ADDRESS               a tensor of that send is gone

Two things are checked. `World` keeps its promise: a transfer follows all work from before it was queued, and
precedes all work from after `finish`. And whatever was promised, no work and transfer that touch the same
memory are left unordered, which also holds the engine to its side and covers the allocator's reuse. A kernel
touches the memory that one of its arguments points into.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

Clock = Counter[str]
"""For each stream, the line of its latest operation that is certain to have ended."""


class Operation(NamedTuple):
    line: int
    stream: str
    name: str
    after: Clock

    def precedes(self, other: "Operation") -> bool:
        return other.after[self.stream] >= self.line


@dataclass
class Promise:
    kind: str
    queued: int
    finished: int | None = None
    freed: dict[int, int] = field(default_factory=dict)
    """The line at which each tensor of a send went, by its address."""


class Race(NamedTuple):
    kind: str
    """`early`: the transfer may start too soon. `late`: it may end too late."""
    by_address: bool
    """Whether the two touch the same memory. Otherwise, only a promise is broken."""
    transfer: Operation
    work: Operation

    def __repr__(self) -> str:
        work, transfer = (f"{x.name} (line {x.line})" for x in (self.work, self.transfer))
        return f"{transfer} may be too {self.kind} for {work}"


class Trace:
    def __init__(self, lines: list[str]) -> None:
        self.work: list[Operation] = []
        self.touches: list[tuple[int, Operation]] = []
        self.transfers: list[tuple[Operation, list[range]]] = []
        self.promises: list[Promise] = []
        self._streams: dict[str, Clock] = defaultdict(Clock)
        self._events: dict[str, Clock] = defaultdict(Clock)
        self._everything = Clock()
        """What all work from now on follows."""
        for self._line, text in enumerate(lines, 1):
            action, *words = text.split() or ["skip"]
            getattr(self, f"_{action}")(*words)
        self.touches.sort(key=lambda touch: touch[0])

    def _skip(self) -> None:
        """A line that a test has blanked."""

    def _operation(self, stream: str, name: str) -> Operation:
        operation = Operation(self._line, stream, name, self._streams[stream] | self._everything)
        self._streams[stream] = operation.after | Clock({stream: self._line})
        return operation

    def _work(self, stream: str, name: str, *addresses: str) -> None:
        self.work.append(self._operation(stream, name))
        self.touches += [(int(address, 16), self.work[-1]) for address in addresses]

    def _transfer(self, stream: str, name: str, *ranges: str) -> None:
        numbers = ([int(number, 16) for number in text.split(":")] for text in ranges)
        memory = [range(start, start + size) for start, size in numbers if size]
        self.transfers.append((self._operation(stream, name), memory))

    def _so_far(self, stream: str) -> Clock:
        clock = self._everything
        for other in self._streams.values() if stream == "all" else [self._streams[stream]]:
            clock = clock | other
        return clock

    def _record(self, stream: str, event: str) -> None:
        self._events[event] = self._so_far(stream)

    def _wait(self, stream: str, event: str) -> None:
        if stream in ("all", "host"):
            self._everything = self._everything | self._events[event]
        else:
            self._streams[stream] = self._streams[stream] | self._events[event]

    def _synchronize(self, stream: str) -> None:
        self._everything = self._so_far(stream)

    def _mark(self, what: str, *words: str) -> None:
        if what == "queued":
            self.promises.append(Promise(words[0], self._line))
        elif what == "freed":
            self.promises[int(words[0])].freed[int(words[1], 16)] = self._line
        elif what == "finished":
            for promise in self.promises[: int(words[0]) + 1]:
                promise.finished = promise.finished or self._line

    def touching(self, memory: range) -> list[Operation]:
        first, end = (
            bisect.bisect_left(self.touches, x, key=lambda t: t[0]) for x in (memory.start, memory.stop)
        )
        return [work for _, work in self.touches[first:end]]

    def races(self) -> list[Race]:
        by_stream: dict[str, list[Operation]] = defaultdict(list)
        for work in self.work:
            by_stream[work.stream].append(work)
        found: list[Race] = []
        for (transfer, ranges), promise in zip(self.transfers, self.promises, strict=True):
            if ranges:
                for stream in by_stream.values():
                    found += _broken_promises(transfer, promise, stream)
            for memory in ranges:
                touching = self.touching(memory)
                # An all-gather only reads its part, unless that lies in the whole. A checkpoint may too.
                if transfer.name == "all-gather" and memory is ranges[0] and memory.start not in ranges[1]:
                    touching = [work for work in touching if work.name != "download"]
                found += _shared_memory(transfer, promise, memory, touching)
        return found


def _broken_promises(transfer: Operation, promise: Promise, stream: list[Operation]) -> Iterator[Race]:
    """A stream runs in order, so it is enough to look at its work on either side."""
    before = bisect.bisect(stream, promise.queued, key=lambda work: work.line)
    if before and not stream[before - 1].precedes(transfer):
        yield Race("early", False, transfer, stream[before - 1])
    if promise.finished:
        after = bisect.bisect(stream, promise.finished, key=lambda work: work.line)
        if after < len(stream) and not transfer.precedes(stream[after]):
            yield Race("late", False, transfer, stream[after])


def _shared_memory(
    transfer: Operation, promise: Promise, memory: range, touching: list[Operation]
) -> Iterator[Race]:
    for work in touching:
        if work.precedes(transfer) or transfer.precedes(work):
            continue
        # TensorFlow only reads a tensor that is alive, and may do so while it is being sent.
        if promise.kind == "send" and promise.queued < work.line < promise.freed.get(
            memory.start, float("inf")
        ):
            continue
        yield Race("early" if work.line < transfer.line else "late", True, transfer, work)
