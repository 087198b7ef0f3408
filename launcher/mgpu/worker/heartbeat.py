"""A rank's regular word on what it is doing, from which the launcher tells slow from frozen."""

import contextlib
import faulthandler
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal

import psutil

State = Literal["moving", "working", "waiting", "blocked", "joining"]
"""Since the last heartbeat, a rank got further; or computed; or waited for the others; or did nothing at all.
One that is joining falls silent, since MPI's start holds Python's lock until all ranks have arrived."""

WORLD = "mgpu/comm/world.py"
"""A rank that is in this file waits for the others."""
_IDLE_SHARE = 0.02
"""A rank that uses less of a core than this does nothing."""
_SHOWN_FRAMES = 8


class Heartbeat:
    """A thread that regularly reports this rank's state and stack to the launcher."""

    def __init__(self, report: Callable[..., None], rank: int, seconds: float) -> None:
        self.mark: Callable[[], object] = lambda: None
        """Its value changes whenever the rank gets further."""
        self.stalled: Callable[[], bool] = lambda: False
        """Whether its GPU is stuck in a transfer. The rank then waits for the others, wherever it is."""
        self._report, self._rank, self._seconds, self._patient = report, rank, seconds, False
        self._joining, self._idle, self._lock = False, False, threading.Lock()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        """Surrounds work that may rest for long, on a disk or on another program."""
        before, self._patient = self._patient, True
        try:
            yield
        finally:
            self._patient = before

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        """Surrounds a wait for a script, which may take any time."""
        self._idle = True
        try:
            yield
        finally:
            self._idle = False

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """Surrounds the start of MPI."""
        self._joining = True
        self._send("joining", "MainThread:\n  the start of MPI")
        yield
        self._joining = False

    def _send(self, state: State, stack: str) -> None:
        try:
            with self._lock:
                state = "joining" if self._joining else state
                self._report("heartbeat", rank=self._rank, state=state, stack=stack)
        except OSError:  # Nobody is left to end this rank.
            os._exit(1)

    def _beat(self) -> None:
        before: tuple[object, str, float] = (None, "", 0.0)
        while True:
            # Transfers poll, so their thread is busy also when nothing arrives.
            ignored = {t for t in threading.enumerate() if t.name.startswith(("heartbeat", "transfers"))}
            calls = _calls([t for t in threading.enumerate() if not (t in ignored or t.daemon)])
            waiting = any(WORLD in call for call in calls.get(threading.main_thread().name, []))
            waiting = self.stalled() or waiting
            stack = "\n".join(_shown(name, own) for name, own in calls.items())
            mark, used = self.mark(), _cpu_seconds({thread.native_id for thread in ignored})
            busy = not waiting and (stack != before[1] or used - before[2] > _IDLE_SHARE * self._seconds)
            state: State = "waiting" if waiting else "working" if busy or self._patient else "blocked"
            if mark != before[0] or (busy and self._patient) or self._idle:
                state = "moving"
            self._send(state, stack[:2500])
            before = (mark, stack, used)
            time.sleep(self._seconds)


def _calls(threads: list[threading.Thread]) -> dict[str, list[str]]:
    """The stack of each thread that has work. Frame objects would keep their tensors alive."""
    with open(os.memfd_create("stacks"), "r+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        dumps = re.findall(r"hread 0x(\w+).*\n((?:  .*\n)*)", file.read())
    calls = {int(ident, 16): text.splitlines()[::-1] for ident, text in dumps}
    found = {thread.name: calls.get(thread.ident or 0) for thread in threads}
    return {name: own for name, own in found.items() if own and not own[-1].endswith(" _worker")}


def _shown(name: str, calls: list[str]) -> str:
    """The calls inside TensorFlow and the import system would crowd out the model's."""
    outer = [call for call in calls[:-1] if "/tensorflow/" not in call and "<frozen" not in call]
    return "\n".join([f"{name}:", *outer[1 - _SHOWN_FRAMES :], calls[-1]])


def _cpu_seconds(ignored: set[int | None]) -> float:
    """The time used by this process's other threads and its descendants, such as a compiler or the scorer."""
    process = psutil.Process()
    total = sum(t.user_time + t.system_time for t in process.threads() if t.id not in ignored)
    total += sum(process.cpu_times()[2:4])
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:4])
    return total
