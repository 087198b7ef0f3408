"""A rank's connection to the others: control messages, and one ordered queue of tensor transfers.

Transfers run one after another on a thread of their own, like a CUDA stream. They overlap with compute,
and an order that would deadlock under NCCL deadlocks under every transport, where tests can see it.
"""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from mpi4py import MPI
from mpi4py.util import pkl5

from mgpu.comm.buffers import empty
from mgpu.comm.channel import Channel, Transport
from mgpu.comm.clock import Clock, Kind
from mgpu.comm.mpi import poll
from mgpu.errors import MgpuError

T = TypeVar("T")
Ranks = tuple[int, ...]
Named = dict[str, tf.Tensor]


class Alarm(Exception):
    """Another rank has given up this step."""


class World:
    def __init__(self, transport: str, comm: MPI.Intracomm = MPI.COMM_WORLD) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.clock = Clock()
        self._control, self._spare, self._headers, self._alarms = (comm.Dup() for _ in range(4))
        self._alarmed = False
        self._queue = ThreadPoolExecutor(1, "transfers")
        self._pending: list[Future[Any]] = []
        self._channels: dict[Ranks, Channel | None] = {}
        self._name = transport
        if self.size > 1:
            kind = pkgutil.resolve_name(f"mgpu.comm.{transport}:{transport.title()}Transport")
            self._transport: Transport = self.wait(self._submit(kind, comm.Dup()))

    def connect(self, groups: Iterable[Ranks]) -> None:
        """Opens a channel for each group, and tests it. All ranks call this with the same groups."""
        for ranks in sorted(set(groups) - set(self._channels)):
            if len(ranks) > 1:
                self._channels[ranks] = self.wait(self._submit(self._transport.channel, ranks))
                if self.rank in ranks:
                    self._check(ranks)

    def _check(self, ranks: Ranks) -> None:
        values = np.arange(3 * len(ranks), dtype=np.float32)
        found = self.gathered(ranks, self.summed(ranks, tf.multiply(values, self.rank + 1)))
        if not _sums_are_right(np.ravel(found), ranks):
            raise MgpuError(f"The {self._name} transport gave wrong sums among ranks {ranks}.")

    def _submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future = self._queue.submit(function, *arguments)
        self._pending.append(future)
        return future

    @property
    def waited(self) -> float:
        """Seconds so far."""
        return sum(list(self.clock.waits.values()))  # Another thread asks too.

    def wait(self, future: Future[T], kind: Kind = "communication") -> T:
        self.finish(future, kind)
        return future.result()

    def finish(self, last: Future[Any] | None = None, kind: Kind = "communication") -> None:
        """Waits for the queue up to `last`, or for all of it. Raises the first error in it."""
        with self.clock.span(kind):
            while self._pending and (last is None or last in self._pending):
                while not wait(self._pending[:1], timeout=0.05).done:
                    self._listen()
                self._pending.pop(0).result()

    def _channel(self, ranks: Ranks) -> Channel:
        channel = self._channels[ranks]
        assert channel is not None
        return channel

    def reduce_scatter(self, ranks: Ranks, whole: tf.Tensor, part: tf.Tensor) -> None:
        """Queues `Channel.reduce_scatter`. For a group of one, `part` must be `whole`."""
        if len(ranks) > 1:
            self._submit(self._channel(ranks).reduce_scatter, whole, part)

    def all_gather(self, ranks: Ranks, whole: tf.Tensor, part: tf.Tensor) -> None:
        """Queues `Channel.all_gather`. For a group of one, `part` must be `whole`."""
        if len(ranks) > 1:
            self._submit(self._channel(ranks).all_gather, whole, part)

    def summed(self, ranks: Ranks, whole: tf.Tensor) -> tf.Tensor:
        """This rank's part, along the first axis, of the group's sum."""
        if len(ranks) == 1:
            return whole
        part = empty([whole.shape[0] // len(ranks), *whole.shape[1:]], whole.dtype)
        self.reduce_scatter(ranks, whole, part)
        self.finish()
        return part

    def gathered(self, ranks: Ranks, part: tf.Tensor) -> tf.Tensor:
        """The group's tensors, joined along the first axis."""
        if len(ranks) == 1:
            return part
        whole = empty([part.shape[0] * len(ranks), *part.shape[1:]], part.dtype)
        self.all_gather(ranks, whole, part)
        self.finish()
        return whole

    def send(self, peer: int, tensors: Named) -> None:
        def transfer() -> None:
            header = {name: (x.shape.as_list(), x.dtype.name) for name, x in tensors.items()}
            poll(self._headers.isend(header, peer).Test)
            self._channel(pair(self.rank, peer)).send(list(tensors.values()))

        self._submit(transfer)

    def receive(self, peer: int) -> Future[Named]:
        def transfer() -> Named:
            poll(lambda: self._headers.Iprobe(peer))
            tensors = {name: empty(*spec) for name, spec in self._headers.recv(source=peer).items()}
            self._channel(pair(self.rank, peer)).receive(list(tensors.values()))
            return tensors

        return self._submit(transfer)

    def share(self, value: T) -> list[T]:
        """Every rank's `value`. Also a barrier."""
        with self.clock.span("idle"):
            return self._met().allgather(value)

    def scatter(self, values: Sequence[T] | None) -> T:
        """This rank's among rank 0's `values`, which may hold large arrays."""
        return values[0] if values and self.size == 1 else pkl5.Intracomm(self._met()).scatter(values)

    def collect(self, value: T) -> list[T]:
        """Every rank's `value`, on rank 0 only."""
        return [value] if self.size == 1 else pkl5.Intracomm(self._met()).gather(value) or []

    def _met(self) -> MPI.Intracomm:
        """The control channel, once all ranks have come. MPI's own calls would spin until then."""
        arrival = self._control.Ibarrier()
        poll(lambda: arrival.Test() or self._listen())
        return self._control

    def _listen(self) -> bool:
        if not self._alarmed and self._alarms.Iprobe():
            raise Alarm
        return False

    def close(self) -> None:
        """Ends MPI, for a process that is about to exit."""
        self.share(None)
        if self.size > 1:
            self.wait(self._submit(self._transport.close))
        MPI.Finalize()

    def abandon(self) -> None:
        """Gives up the queue and raises `Alarm` on the other ranks. Only `share` works afterwards."""
        self._alarmed, self._control = True, self._spare
        self._raised = [self._alarms.Isend(b"", rank) for rank in range(self.size) if rank != self.rank]


def _sums_are_right(found: np.ndarray, ranks: Ranks) -> bool:
    """Each rank contributed 0, 1, 2 and so on, times one more than its number."""
    return np.array_equal(found, np.arange(len(found)) * (sum(ranks) + len(ranks)))


def pair(one: int, other: int) -> Ranks:
    return min(one, other), max(one, other)
