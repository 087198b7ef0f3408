"""The queue for transports whose calls block. It makes them on a thread of its own, like a CUDA stream."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import tensorflow as tf
from mpi4py import MPI

from mgpu.comm.channel import Channel, Transport
from mgpu.comm.messages import Headers, poll
from mgpu.comm.transfers import Named, Ranks, pair

T = TypeVar("T")


class HostQueue:
    """A `TransferQueue`. It calls `listen` now and then while it waits, which may raise."""

    def __init__(
        self, kind: Callable[[MPI.Intracomm], Transport], world: MPI.Intracomm, listen: Callable[[], None]
    ) -> None:
        self._rank, self._headers, self._listen = world.rank, Headers(world), listen
        self._thread = ThreadPoolExecutor(1, "transfers")
        self._pending: list[Future[Any]] = []
        self._channels: dict[Ranks, Channel] = {}
        self._transport = self._call(kind, world)

    def _submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future = self._thread.submit(function, *arguments)
        self._pending.append(future)
        return future

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        future = self._submit(function, *arguments)
        self.drain()
        return future.result()

    def connect(self, ranks: Ranks) -> None:
        if channel := self._call(self._transport.channel, ranks):
            self._channels[ranks] = channel

    def reduce_scatter(self, ranks: Ranks, whole: tf.Tensor, part: tf.Tensor) -> Future[Any]:
        return self._submit(self._channels[ranks].reduce_scatter, whole, part)

    def all_gather(self, ranks: Ranks, whole: tf.Tensor, part: tf.Tensor) -> Future[Any]:
        return self._submit(self._channels[ranks].all_gather, whole, part)

    def send(self, peer: int, tensors: Named) -> None:
        def transfer() -> None:
            poll(self._headers.send(peer, tensors).Test)
            self._channels[pair(self._rank, peer)].send(list(tensors.values()))

        self._submit(transfer)

    def receive(self, peer: int) -> Future[Named]:
        def transfer() -> Named:
            poll(lambda: self._headers.arrived(peer))
            tensors = self._headers.allocate(peer)
            self._channels[pair(self._rank, peer)].receive(list(tensors.values()))
            return tensors

        return self._submit(transfer)

    def advance(self) -> None:
        """The thread needs no help."""

    def finish(self, last: Future[Any] | None) -> None:
        while self._pending and (last is None or last in self._pending):
            while not wait(self._pending[:1], timeout=0.05).done:
                self._listen()
            self._pending.pop(0).result()

    def drain(self) -> None:
        self.finish(None)

    def stalled(self) -> bool:
        """Never, since `finish` shows a transfer that does not end."""
        return False

    def abandon(self) -> None:
        """A transfer that never ends holds up only the thread."""

    def close(self) -> None:
        self._call(self._transport.close)
