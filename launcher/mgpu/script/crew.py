"""Rank 0 runs the script. The other ranks wait, and join it in whatever it asks of their worker."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mgpu.comm.world import World
from mgpu.errors import MgpuError


def optimise_graphs(wanted: bool) -> None:
    """Keras counts on Grappler. The engine's memory is predictable only without it."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not wanted})


class Crew:
    def __init__(self, world: World) -> None:
        self.world = world
        self.worker: Any = None
        self.broken = False
        """Rank 0 left the others in the middle of a call."""

    def hire(self, kind: Callable[..., Any] | None, *arguments: Any) -> None:
        """Replaces each rank's worker by `kind(world, *arguments)`."""
        self.call("", kind, *arguments)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self.deal(method, [arguments] * self.world.size)

    def deal(self, method: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Calls the method on every rank, each with its own arguments. Returns all results."""
        if self.broken:
            raise MgpuError("An earlier error interrupted a step, so the ranks cannot go on.")
        self.broken = self.world.size > 1
        results = self._obey(*self.world.scatter([(method, own) for own in arguments]))
        self.broken = False
        return results

    def _obey(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        if method:
            return self.world.collect(getattr(self.worker, method)(*arguments))
        kind, *rest = arguments
        self.worker = None
        gc.collect()  # Its traced functions refer back to it, and would keep its device memory.
        optimise_graphs(True)
        self.worker = kind and kind(self.world, *rest)
        return self.world.collect(None)

    def serve(self) -> None:
        order: Any
        while order := self.world.scatter(None):
            self._obey(*order)
        self.world.close()

    def dismiss(self) -> None:
        self.world.scatter([None] * self.world.size)
        self.world.close()
