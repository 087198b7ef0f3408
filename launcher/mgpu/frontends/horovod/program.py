"""A rank that runs a Horovod script, whose output travels to the launcher as events."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mgpu.errors import MgpuError
from mgpu.frontends.python import Program, execute, flush_files
from mgpu.worker.device_setup import environment
from mgpu.worker.job import Job, Reporter

_CHUNK = 512
"""Bytes in an event. Even escaped, it fits one write to a pipe, so the events of ranks do not mix."""


@contextmanager
def _relayed(report: Callable[..., None], rank: int) -> Iterator[None]:
    """Sends on whatever this process, its libraries and its children print."""

    def relay(stream: int, source: int) -> None:
        while text := os.read(source, 1 << 16).decode("latin-1"):
            for start in range(0, len(text), _CHUNK):
                end = start + _CHUNK
                report("output", rank=rank, stream=stream, text=text[start:end], more=end < len(text))

    logs, threads = {stream: os.dup(stream) for stream in (1, 2)}, []
    for stream in logs:
        source, sink = os.pipe()
        os.dup2(sink, stream)
        os.close(sink)
        threads.append(threading.Thread(target=relay, args=(stream, source), daemon=True))
        threads[-1].start()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for stream, log in logs.items():
            os.dup2(log, stream)
        for thread in threads:
            thread.join(5)  # A child that the script has left running still holds the pipe.


def run(job: Job, rank: int, report: Reporter) -> None:
    assert job.script is not None
    os.environ.update(environment(job.devices[rank]))
    os.sched_setaffinity(0, job.devices[rank].cores)

    from mgpu.frontends.horovod.keras3 import mend

    mend()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # The input that mpirun gives a rank never ends.
    os.chdir(job.script["folder"])
    with _relayed(report, rank):
        # After a failure, the script's threads may wait for the other ranks forever.
        status = execute(Program.parse(job.script["words"]), waits_after_failure=False)
        flush_files()
    if status:
        raise MgpuError(f"The script exited with status {status} on rank {rank}.")
    if not rank:
        report("end", reason="done")
