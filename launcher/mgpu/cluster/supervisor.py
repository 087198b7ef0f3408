"""Starting the ranks through MPI, following their events, and ending them all together."""

import contextlib
import os
import re
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import IO, Any

from mgpu.cluster.mpi import environment, mpirun
from mgpu.cluster.preflight import agreed
from mgpu.cluster.remote import PYTHON
from mgpu.cluster.watchdog import Lost, Watchdog, hang_seconds
from mgpu.errors import InputError, MgpuError
from mgpu.worker.job import Job, parse_event

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_ECHO_SECONDS = 1
"""`timeout` and other wrappers pass on a Ctrl-C that the launcher has also had itself."""
_SAVING = "Stopping after this step, with a checkpoint. Another Ctrl-C stops at once, without one."
_CRASHES = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV")
"""A rank's own doing, and so likely to repeat."""


class OutOfMemory(MgpuError):
    """A rank's allocator refused a tensor."""


class OutOfMemoryInValidation(OutOfMemory):
    """Smaller batches for validation may cure it, and leave training as it is."""


class ReserveTooSmall(MgpuError):
    """NCCL found too little of a GPU's memory left outside the allocator."""


FAILURES = {
    "memory": OutOfMemory,
    "validation": OutOfMemoryInValidation,
    "reserve": ReserveTooSmall,
    "input": InputError,
}
"""The error for each cause that a rank can report."""


class Stopped(MgpuError):
    """A signal has ended the launch."""

    def __init__(self, number: int, detail: str) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}{detail}")
        self.number, self.exit_status = number, 128 + number


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """A signal that was ignored, as under nohup, stays so. A shell's background jobs still take SIGINT."""
    wanted = [n for n in _SIGNALS if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@dataclass
class _Watch:
    """What the ranks and the signals have told so far."""

    dog: Watchdog
    training: bool = False
    signal: int | None = None
    interrupted: float | None = None
    """When the first Ctrl-C came."""
    failure: dict[str, Any] | None = None
    end: dict[str, Any] | None = None
    frozen: Lost | None = None
    terminated: set[int] = field(default_factory=set)
    """The ranks that got SIGTERM, upon which all save and end."""

    def insists(self, number: int, now: float) -> bool:
        """Notes a signal. Returns whether it is a second Ctrl-C, which does not wait for a checkpoint."""
        self.signal = self.signal or number
        if number != signal.SIGINT:
            return False
        self.interrupted = self.interrupted or now
        return now - self.interrupted > _ECHO_SECONDS


def _lines(stream: IO[bytes]) -> Iterator[str]:
    """The stream's lines, and an empty one whenever it has been quiet for a while."""
    rest = b""
    while True:
        if not select.select([stream], [], [], 0.25)[0]:
            yield ""
        elif chunk := os.read(stream.fileno(), 1 << 16):
            *whole, rest = (rest + chunk).split(b"\n")
            yield from (line.decode(errors="replace") + "\n" for line in whole)
        else:
            yield rest.decode(errors="replace")
            return


def supervise(
    job: Job, show: Callable[[dict[str, Any]], None], ending: threading.Event | None = None
) -> dict[str, Any]:
    """Runs the job, and returns its `end` event. Raises the cause of any other ending.

    With `ending`, signals are the caller's business, and the ranks are killed once that event is set.
    """
    horovod = bool(job.script and job.script["horovod"])
    if horovod and any(device.task for device in job.devices):
        raise InputError(
            "A Horovod script picks its GPU from all of its host's, but srun shows each task only its own. "
            "Use --gpus-per-node in place of --gpus-per-task."
        )
    job = agreed(job)
    command = [*PYTHON, "mgpu.cluster.reaper", *mpirun(job.devices, *PYTHON, "mgpu.worker.main")]
    watch, other = _Watch(Watchdog(len(job.devices), job.hang_seconds)), []

    def on_signal(number: int, _: FrameType | None) -> None:
        if watch.insists(number, time.monotonic()) or not watch.training:
            orders.close()
        elif not orders.closed:
            with contextlib.suppress(BrokenPipeError):
                orders.write(b"s")

    reading, writing = os.pipe()
    with (
        open(writing, "wb", buffering=0) as orders,
        contextlib.nullcontext() if ending else handling_signals(on_signal),
        subprocess.Popen(
            command,
            stdin=reading,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment(job.devices, hang_seconds() / 2) | job.environment(),
            start_new_session=True,  # Ctrl-C reaches only the launcher.
            close_fds=False,  # The keeper holds the run's lock until the last rank is gone.
        ) as keeper,
        orders,  # Closed before the wait for the keeper, if showing an event fails.
    ):
        os.close(reading)
        assert keeper.stdout
        then, warned = time.monotonic(), False
        for line in _lines(keeper.stdout):
            event = parse_event(line)
            if event is None:
                if line.strip():
                    other.append(line)
            elif event["kind"] == "heartbeat":
                watch.dog.hear(event)
            elif event["kind"] == "signal":
                if not ending:
                    on_signal(event["number"], None)
            elif event["kind"] == "lost":
                if not (orders.closed or watch.end or watch.failure):
                    watch.frozen = Lost(f"The connection to {event['host']} broke: {event['reason']}", [])
                orders.close()
            elif event["kind"] == "terminated":
                watch.terminated.add(event["rank"])
            elif event["kind"] == "failure":
                if not watch.failure or watch.failure["cause"] == "link":  # A peer may know why it broke.
                    watch.failure = event
                if not event["orderly"]:
                    orders.close()
            elif event["kind"] == "end":
                watch.end = event
            else:
                watch.training |= event["kind"] == "training"
                show(event)
            if watch.interrupted and not (warned or job.script or orders.closed):
                show({"kind": "note", "text": _SAVING})
                warned = True
            elapsed, then = time.monotonic() - then, time.monotonic()
            if ending and ending.is_set():
                orders.close()
            if not (horovod or orders.closed) and (frozen := watch.dog.check(elapsed, watch.training)):
                watch.frozen = frozen
                orders.close()
                keeper.send_signal(signal.SIGCONT)
    return _outcome(job, watch, "".join(other))


def _outcome(job: Job, watch: _Watch, mpirun_output: str) -> dict[str, Any]:
    end, failure = watch.end or {}, watch.failure
    saved = f" after step {end['step']}, with a checkpoint." if end.get("step") else "."
    if watch.signal:
        cause = failure["message"] if failure else watch.frozen
        raise Stopped(watch.signal, f"{saved} {cause}" if cause and end.get("step") is None else saved)
    if failure and failure["cause"] != "link":
        raise FAILURES.get(failure["cause"], MgpuError)(failure["message"])
    stopped = end.get("reason") == "stopped" and not job.script
    if end and not stopped:
        return end
    if watch.frozen:
        raise watch.frozen
    if stopped and 0 < len(ranks := sorted(watch.terminated)) < len(job.devices):
        raise Lost(f"Rank {ranks[0]} was ended by SIGTERM{saved}", ranks)
    if stopped:  # A signal to all ranks, as from a scheduler, is meant for the job.
        raise Stopped(signal.SIGTERM if watch.terminated else signal.SIGUSR1, saved)
    if death := re.search(r"process rank (\d+) .*?exited on\s+signal\s+(\d+)", mpirun_output, re.DOTALL):
        rank, name = int(death[1]), signal.Signals(int(death[2])).name
        hint = " The host may be out of memory." if name == "SIGKILL" else ""
        message = f"Rank {rank} was killed by {name}.{hint} Its log is {job.log(rank)}."
        raise Lost(message, [rank], tries=1) if name in _CRASHES else Lost(message, [rank])
    if failure:
        raise Lost(failure["message"], [], tries=1)
    message = f"The ranks ended without finishing. Their logs are in {job.log(0).parent}.\n{mpirun_output}"
    raise Lost(message.strip(), [], tries=1) if watch.dog.heartbeats else MgpuError(message.strip())
