"""Recording what all ranks do during a step, for `mgpu report` and Perfetto."""

import functools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from mgpu.comm.clock import Kind
from mgpu.comm.world import World
from mgpu.files import write_whole, writing
from mgpu.run.traces import TIMELINE, TRACE, Label, Span, Trace

_PROFILED_STEPS = 128


class Timeline:
    """Records steps 1, 2, 4, 8 and so on of a launch, and its last, so it costs nothing in the long run."""

    def __init__(self, world: World, run: Path, profile: bool) -> None:
        self._world, self._run, self._profile = world, run, profile
        self._count, self._seconds = 0, Counter[Kind]()
        self._profiled: list[Any] = []
        self._unwritten = 0

    @contextmanager
    def step(self, number: int, is_last: bool = False, waited: float = 0) -> Iterator[None]:
        """The rank has `waited` so many seconds for the step's batch, before it."""
        self._count += 1
        clock, spans = self._world.clock, list[Any]()
        due = self._count.bit_count() == 1 or is_last
        profiling = self._profile and self._count <= _PROFILED_STEPS
        clock.spans = spans if due or profiling else None
        before, start = clock.waits.copy(), time.perf_counter()
        yield
        clock.spans, waits = None, clock.waits - before
        if self._count == 2:  # The first step compiles.
            self._seconds.clear()
        self._seconds.update({"compute": time.perf_counter() - start - waits.total(), **waits})
        self._seconds.update({"input": waited})
        if profiling:
            self._profiled += spans
            self._unwritten = number
        if due:
            self._write(TIMELINE, number, spans)
            self.finish()

    def finish(self) -> None:
        """Writes the profiled steps that are still to be written. All ranks call it together."""
        if self._unwritten:
            self._write(TRACE, self._unwritten, self._profiled)
        self._unwritten = 0

    def _write(self, name: str, number: int, spans: list[Any]) -> None:
        self._world.share(None)
        now = time.perf_counter()  # The same moment on all ranks, whose clocks may differ.
        ranks = self._world.collect(([(k, n, a - now, b - a) for k, n, a, b in spans], self._seconds))
        if not ranks:
            return
        first = min(start for own, _ in ranks for _, _, start, _ in own)
        events: list[Span | Label] = []
        for rank, (own, _) in enumerate(ranks):
            events.append(Label(pid=rank, args={"name": f"rank {rank}"}))
            for kind, label, start, length in sorted(own, key=lambda span: span[2]):
                since = start - first
                events.append(Span(name=label, cat=kind, pid=rank, ts=1e6 * since, dur=1e6 * length))
        trace = Trace(traceEvents=events, step=number, seconds=[dict(seconds) for _, seconds in ranks])
        with writing(self._run):
            write_whole(self._run / name, trace.model_dump_json())


@functools.cache
def _device() -> str:
    return "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"


def reset_peak() -> None:
    tf.config.experimental.reset_memory_stats(_device())


def peak_bytes() -> int:
    return tf.config.experimental.get_memory_info(_device())["peak"]
