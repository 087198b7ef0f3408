"""The interface of a transport."""

from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf


class Channel(Protocol):
    """Moves tensors among a fixed group of ranks. Calls block, and all come from one thread.

    Every transport keeps NCCL's rules: parts are equal, a send ends only once it is received, and any two
    ranks make the calls that they share in the same order. `part` may be this rank's own part of `whole`.
    """

    def reduce_scatter(self, whole: tf.Tensor, part: tf.Tensor) -> None:
        """Sums the float32 `whole` over the group, leaving this rank's part of the sum in `part`."""

    def all_gather(self, whole: tf.Tensor, part: tf.Tensor) -> None:
        """Fills `whole` with each rank's `part`, in order."""

    def send(self, tensors: Sequence[tf.Tensor]) -> None:
        """To the other rank of a pair."""

    def receive(self, tensors: Sequence[tf.Tensor]) -> None:
        """From the other rank of a pair, into `tensors`."""


class Transport(Protocol):
    def channel(self, ranks: tuple[int, ...]) -> Channel | None:
        """All ranks call this together, with ascending `ranks`. Those outside the group get None."""

    def close(self) -> None:
        """Stops whatever still uses MPI."""
