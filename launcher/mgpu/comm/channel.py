"""The interface of a transport."""

from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf


class Channel(Protocol):
    """Moves tensors among a fixed group of ranks. Calls block, unless they go to a CUDA stream.

    It keeps the rules of `TransferQueue`, which also describes the collectives.
    """

    def reduce_scatter(self, whole: tf.Tensor, part: tf.Tensor) -> None: ...

    def all_gather(self, whole: tf.Tensor, part: tf.Tensor) -> None: ...

    def send(self, tensors: Sequence[tf.Tensor]) -> None:
        """Sends to the other rank of a pair."""

    def receive(self, tensors: Sequence[tf.Tensor]) -> None:
        """Receives from the other rank of a pair, into `tensors`."""


class Transport(Protocol):
    """Opens the channels of a `HostQueue`."""

    def channel(self, ranks: tuple[int, ...]) -> Channel | None:
        """All ranks call this together, with ascending `ranks`. Those outside the group get None."""

    def close(self) -> None:
        """Stops whatever still uses MPI."""
