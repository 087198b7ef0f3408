"""Passing the launcher's signals on to the script, but never in the middle of a step or a save.

Each reaches the ranks as SIGUSR1, and the launcher writes the true number to a file. Free of TensorFlow.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

_ECHO_SECONDS = 1
"""A wrapper such as `timeout` passes on a signal that the launcher has also had itself."""


def _record(run: Path) -> Path:
    return run / "logs" / "signals"


@contextmanager
def recorded(run: Path) -> Iterator[None]:
    """In the launcher: Python writes a byte for each signal that it gets, before any handler runs."""
    with _record(run).open("wb", buffering=0) as file:
        os.set_blocking(file.fileno(), False)
        before = signal.set_wakeup_fd(file.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)


class Signals:
    """The script's own handler gets a signal if it has one. Otherwise it is treated like Ctrl-C."""

    def __init__(self, run: Path) -> None:
        self._record, self._last = _record(run), -math.inf
        self._handlers: dict[int, Any] = {signal.SIGUSR1: signal.SIG_DFL}
        self._pending: list[int] = []
        self._holds = 0
        self.terminated = False
        """A signal has come that would have ended plain Python at once."""

    def install(self) -> None:
        set_handler, get_handler = signal.signal, signal.getsignal

        def getsignal(number: int) -> Any:
            return self._handlers[number] if number in self._handlers else get_handler(number)

        def set_for_script(number: int, handler: Any) -> Any:
            before = getsignal(number)
            if number != signal.SIGUSR1:
                set_handler(number, self._receive if callable(handler) else handler)
            self._handlers[number] = handler
            return before

        set_handler(signal.SIGUSR1, self._relay)
        set_for_script(signal.SIGINT, signal.default_int_handler)
        vars(signal).update(signal=set_for_script, getsignal=getsignal)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_holds", 0))

    def _relay(self, _: int, frame: FrameType | None) -> None:
        if time.monotonic() - self._last > _ECHO_SECONDS:
            self._last = time.monotonic()
            numbers = self._record.read_bytes() if self._record.exists() else b""
            self._receive(numbers[-1] if numbers else signal.SIGUSR1, frame)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._holds:
            self._pending.append(number)
            return
        handler = self._handlers.get(number, signal.SIG_DFL)
        if handler == signal.SIG_DFL:
            self.terminated = True
            number, handler = signal.SIGINT, self._handlers[signal.SIGINT]
            if not callable(handler):
                raise KeyboardInterrupt
        if callable(handler):
            handler(number, frame)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Handlers run afterwards. They only ever interrupt the main thread."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            while self._pending and not self._holds:
                self._receive(self._pending.pop(0), None)
