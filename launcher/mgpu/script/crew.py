"""Rank 0 runs the script. The other ranks wait, and join it in whatever it asks of their worker."""

import gc
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from mgpu.comm.world import Alarm, World
from mgpu.errors import MgpuError
from mgpu.script.signals import Signals


def optimise_graphs(wanted: bool) -> None:
    """Keras counts on Grappler. The engine's memory is predictable only without it."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not wanted})


def _for_the_script(error: Exception, rank: int) -> Exception | None:
    """A rank's error in a form that can travel. None if it only heard of another rank's."""
    if isinstance(error, Alarm) or f"{Alarm.__module__}.{Alarm.__name__}" in str(error):  # Or in a graph.
        return None
    if isinstance(error, tf.errors.OpError):
        return type(error)(None, None, error.message)
    return MgpuError(f"Rank {rank} failed with {traceback.format_exception_only(error)[0].strip()}")


class Crew:
    def __init__(self, world: World, signals: Signals) -> None:
        self.world, self.signals = world, signals
        self.worker: Any = None
        self.broken = False
        """A call has failed. The workers still tell what they hold, but can no longer exchange tensors."""
        self.dismissed = False
        self._lock = threading.RLock()

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Keeps out the script's other threads and its signal handlers, which may look at weights."""
        with self.signals.held(), self._lock:
            yield

    def hire(self, kind: Callable[..., Any] | None, *arguments: Any) -> None:
        """Replaces each rank's worker by `kind(world, *arguments)`."""
        if not self.broken:  # Otherwise a transfer may still be using the old worker's memory.
            self.call("", kind, *arguments)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self.deal(method, [arguments] * self.world.size)

    def deal(self, method: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Calls the method on every rank, each with its own arguments. Returns all results.

        An error on any rank is raised here, so that the script can deal with it and save its model.
        """
        with self.undisturbed():
            return self._obey(*self.world.scatter([(method, own) for own in arguments]))

    def _obey(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        try:
            return self.world.collect(self._work(method, arguments))
        except Exception as error:
            if self.broken or self.world.size == 1:
                raise
            self.broken = True
            self.world.abandon()
            errors = self.world.share(_for_the_script(error, self.world.rank))
            if self.world.rank:
                traceback.print_exc()
                return []
            if errors[0]:
                raise
            raise next(filter(None, errors)) from None

    def _work(self, method: str, arguments: Sequence[Any]) -> Any:
        if method:
            return getattr(self.worker, method)(*arguments)
        kind, *rest = arguments
        self.worker = None
        gc.collect()  # Its traced functions refer back to it, and would keep its device memory.
        optimise_graphs(True)
        self.worker = kind and kind(self.world, *rest)

    def serve(self) -> None:
        order: Any
        while order := self.world.scatter(None):
            self._obey(*order)
        self.world.close()

    def dismiss(self) -> None:
        """A broken crew cannot end MPI in good order. The end of rank 0 takes the others with it."""
        with self.undisturbed():
            if not (self.broken or self.dismissed):
                self.dismissed = True
                self.world.scatter([None] * self.world.size)
                self.world.close()
