"""The interface of a rank's queue of transfers. Each transport's module makes one, in `open_queue`."""

from concurrent.futures import Future
from typing import Any, Protocol

import tensorflow as tf

Ranks = tuple[int, ...]
Named = dict[str, tf.Tensor]


def pair(one: int, other: int) -> Ranks:
    return min(one, other), max(one, other)


class TransferQueue(Protocol):
    """Runs a rank's transfers one after another.

    A transfer sees all that TensorFlow was given before it was queued. Until `finish`, its tensors are
    kept alive, nothing else may write them, and those that it writes may not be read.

    Every transport keeps NCCL's rules: parts are equal, a send ends only once it is received, and any two
    ranks queue the transfers that they share in the same order.
    `part` may be this rank's own part of `whole`. A collective's future serves only to name it in `finish`.
    """

    def connect(self, ranks: Ranks) -> None:
        """All ranks call this together, with ascending `ranks`."""

    def reduce_scatter(self, ranks: Ranks, whole: tf.Tensor, part: tf.Tensor) -> Future[Any]:
        """Sums the float32 `whole` over the group, leaving this rank's part of the sum in `part`."""

    def all_gather(self, ranks: Ranks, whole: tf.Tensor, part: tf.Tensor) -> Future[Any]:
        """Fills `whole` with each rank's `part`, in order."""

    def send(self, peer: int, tensors: Named) -> None: ...

    def receive(self, peer: int) -> Future[Named]: ...

    def advance(self) -> None:
        """Does what only the queue's user can do for the transfers in it, and does not wait."""

    def finish(self, last: Future[Any] | None) -> None:
        """See `World.finish`."""

    def drain(self) -> None:
        """See `World.drain`."""

    def stalled(self) -> bool:
        """See `World.stalled`."""

    def abandon(self) -> None:
        """From now on, TensorFlow's work waits for no transfer that another rank may never join."""

    def close(self) -> None:
        """Stops whatever still uses MPI."""
