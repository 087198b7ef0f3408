"""Keeping signals out of a step or a save, and treating those that would end the script like Ctrl-C."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_holding = ContextVar("holding", default=False)


class Signals:
    """The script's own handler gets a signal if it has one."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: list[int] = []
        self._holds, self._lock = 0, threading.RLock()
        self.first: int | None = None
        """The first signal that has asked the launch to end."""
        self.terminated = False
        """A signal has come that would have ended plain Python at once."""

    def install(self) -> None:
        """An ignored signal, as under nohup, stays so. A shell's background jobs still take SIGINT."""
        self._set_handler, get_handler = signal.signal, signal.getsignal

        def getsignal(number: int) -> Any:
            return self._handlers[number] if number in self._handlers else get_handler(number)

        def set_for_script(number: int, handler: Any) -> Any:
            before = getsignal(number)
            ours = callable(handler) or (handler == signal.SIG_DFL and number in _ENDING)
            self._set_handler(number, self._receive if ours else handler)
            self._handlers[number] = handler
            return before

        for number in (number for number in _ENDING if get_handler(number) != signal.SIG_IGN):
            set_for_script(number, signal.SIG_DFL)
        set_for_script(signal.SIGINT, signal.default_int_handler)
        vars(signal).update(signal=set_for_script, getsignal=getsignal)
        os.register_at_fork(after_in_child=self._leave_to_python)

    def _leave_to_python(self) -> None:
        """A pool ends its workers with SIGTERM, for one."""
        self._holds, self._lock = 0, threading.RLock()
        for number, handler in self._handlers.items():
            self._set_handler(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number in _ENDING and number != signal.SIGUSR2 and self.first is None:
            self.first = number
        insists = number == signal.SIGINT and number in self._pending
        if self._holds and not insists:
            self._pending.append(number)
            return
        handler = self._handlers[number]
        if handler == signal.SIG_DFL:
            self.first, self.terminated = self.first or number, True
            number, handler = signal.SIGINT, self._handlers[signal.SIGINT]
            if not callable(handler):
                raise KeyboardInterrupt
        if callable(handler):
            handler(number, frame)

    @property
    def stopping(self) -> bool:
        """Whether a signal that asks the launch to end is being postponed."""
        return any(number in _ENDING for number in self._pending)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Postpones signals, and keeps out other threads than those of a strategy's replicas."""
        if _holding.get():
            yield
            return
        with self.postponed(), self._lock:
            token = _holding.set(True)
            try:
                yield
            finally:
                _holding.reset(token)

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """Handlers run afterwards, unless Ctrl-C comes twice."""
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
