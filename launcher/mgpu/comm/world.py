"""A rank's connection to the others: control messages, and one ordered queue of tensor transfers.

Transfers run one after another, and overlap with compute. An order that would deadlock under NCCL
deadlocks under every transport, where tests can see it.
"""

import functools
import pkgutil
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from mpi4py import MPI
from mpi4py.util import pkl5

from mgpu.comm.buffers import empty
from mgpu.comm.clock import Clock, Kind
from mgpu.comm.messages import poll
from mgpu.comm.transfers import Named, Ranks, TransferQueue
from mgpu.errors import MgpuError

T = TypeVar("T")

_FEW = 1 << 17


class Alarm(Exception):
    """Another rank has given up this step."""


class World:
    """One thread at a time may call it, but any may read `waited` and `stalled`."""

    def __init__(self, transport: str, comm: MPI.Intracomm = MPI.COMM_WORLD) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.clock = Clock()
        self._control, self._spare, self._alarms = (comm.Dup() for _ in range(3))
        self._alarmed = False
        self._connected: set[Ranks] = set()
        self._name = transport
        # A rank that is alone transfers nothing, and so needs neither NCCL nor Horovod.
        open_queue = pkgutil.resolve_name(f"mgpu.comm.{transport if self.size > 1 else 'mpi'}:open_queue")
        self._queue: TransferQueue = open_queue(comm.Dup(), self._listen)

    def connect(self, groups: Iterable[Ranks]) -> None:
        """Opens a channel for each group, and tests it. All ranks call this with the same groups."""
        for ranks in sorted(set(groups) - self._connected):
            if len(ranks) > 1:
                with self.clock.span("communication"):
                    self._queue.connect(ranks)
                self._connected.add(ranks)
                if self.rank in ranks:
                    self._check(ranks)

    def _check(self, ranks: Ranks) -> None:
        values = np.arange(3 * len(ranks), dtype=np.float32)
        found = self.all_gather(ranks, self.reduce_scatter(ranks, tf.multiply(values, self.rank + 1)))
        if not _sums_are_right(np.ravel(found), ranks):
            raise MgpuError(f"The {self._name} transport gave wrong sums among ranks {ranks}.")

    @property
    def waited(self) -> float:
        """Seconds so far."""
        return sum(list(self.clock.waits.values()))  # Another thread asks too.

    @property
    def stalled(self) -> bool:
        """Whether the GPU has been in one and the same transfer since this was last read.

        The host does not wait here for a GPU's transfer, but wherever it next needs a result.
        """
        return self._queue.stalled()

    def wait(self, future: Future[T], kind: Kind = "communication") -> T:
        self.finish(future, kind)
        return future.result()

    def finish(self, last: Future[Any] | None = None, kind: Kind = "communication") -> None:
        """TensorFlow's work from now on sees the results of the queue, up to `last` or all of it, and may
        reuse its buffers. Raises the first error in it. On a GPU, the transfers may still be running."""
        with self.clock.span(kind):
            self._queue.finish(last)

    def drain(self) -> None:
        """Like `finish`, but returns only when the transfers have ended."""
        with self.clock.span("communication"):
            self._queue.drain()

    def start_reduce_scatter(self, ranks: Ranks, whole: tf.Tensor, part: tf.Tensor) -> Future[Any]:
        """Queues `TransferQueue.reduce_scatter`, among two ranks or more."""
        return self._queue.reduce_scatter(ranks, whole, part)

    def start_all_gather(self, ranks: Ranks, whole: tf.Tensor, part: tf.Tensor) -> Future[Any]:
        """Queues `TransferQueue.all_gather`, among two ranks or more."""
        return self._queue.all_gather(ranks, whole, part)

    def reduce_scatter(self, ranks: Ranks, whole: tf.Tensor) -> tf.Tensor:
        """This rank's part, along the first axis, of the group's sum."""
        if len(ranks) == 1:
            return whole
        part = empty([whole.shape[0] // len(ranks), *whole.shape[1:]], whole.dtype)
        self.start_reduce_scatter(ranks, whole, part)
        self.finish()
        return part

    def all_gather(self, ranks: Ranks, part: tf.Tensor) -> tf.Tensor:
        """The group's tensors, joined along the first axis."""
        if len(ranks) == 1:
            return part
        whole = empty([part.shape[0] * len(ranks), *part.shape[1:]], part.dtype)
        self.start_all_gather(ranks, whole, part)
        self.finish()
        return whole

    def all_reduce(self, ranks: Ranks, flat: tf.Tensor) -> tf.Tensor:
        """The group's sum of a float32 vector. All of its ranks get the same bits."""
        count = flat.shape[0]
        if len(ranks) == 1 or not count:
            return flat
        if count * len(ranks) <= _FEW:  # One transfer is quicker than two.
            parts = tf.raw_ops.Empty(shape=_integers(len(ranks), count), dtype=flat.dtype)
            self.start_all_gather(ranks, parts, flat)
            self.finish()
            return tf.raw_ops.Sum(input=parts, axis=_integers(0))
        whole = tf.pad(flat, [[0, -count % len(ranks)]]) if count % len(ranks) else flat
        return tf.slice(self.all_gather(ranks, self.reduce_scatter(ranks, whole)), [0], [count])

    def send(self, peer: int, tensors: Named) -> None:
        self._queue.send(peer, tensors)

    def receive(self, peer: int) -> Future[Named]:
        """Pass the result to `wait`."""
        return self._queue.receive(peer)

    def share(self, value: T) -> list[T]:
        """Every rank's `value`. Also a barrier."""
        with self.clock.span("idle"):
            return [value] if self.size == 1 else self._met().allgather(value)

    def collect(self, value: T) -> list[T]:
        """Every rank's `value`, on rank 0 only."""
        return [value] if self.size == 1 else pkl5.Intracomm(self._met()).gather(value) or []

    def _met(self) -> MPI.Intracomm:
        """The control channel, once all ranks have come. MPI's own calls would spin until then."""
        arrival = self._control.Ibarrier()
        poll(arrival.Test, meanwhile=self._attend)
        return self._control

    def _attend(self) -> None:
        """Another rank may need a transfer of this one's to start, before it can come."""
        self._listen()
        self._queue.advance()

    def _listen(self) -> None:
        if not self._alarmed and self._alarms.Iprobe():
            raise Alarm

    def close(self) -> None:
        """Ends MPI, for a process that is about to exit."""
        self.drain()
        self.share(None)
        self._queue.close()
        MPI.Finalize()

    def abandon(self) -> None:
        """Gives up the queue and raises `Alarm` on the other ranks. Only `share` works afterwards."""
        self._alarmed, self._control = True, self._spare
        self._queue.abandon()
        self._raised = [self._alarms.Isend(b"", rank) for rank in range(self.size) if rank != self.rank]


@functools.lru_cache(256)
def _integers(*values: int) -> tf.Tensor:
    """An eager operation takes longer to convert a Python list than to sum a small tensor."""
    with tf.device("CPU"):
        return tf.constant(values)


def _sums_are_right(found: np.ndarray, ranks: Ranks) -> bool:
    """Each rank contributed 0, 1, 2 and so on, times one more than its number."""
    return np.array_equal(found, np.arange(len(found)) * (sum(ranks) + len(ranks)))
