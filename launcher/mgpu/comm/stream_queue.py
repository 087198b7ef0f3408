"""The queue for NCCL, in which the host never waits for the GPU. A transfer passes through these states.

1. Ready: an event marks the end of TensorFlow's work so far. That work includes the producer of its inputs,
   and the last user of the memory that TensorFlow's allocator has handed out again for its outputs.
2. Announced: all before it have started, and this rank has entered a barrier of the group's hosts.
3. Started: the barrier is complete. NCCL's stream waits for the first event, transfers, and marks a second.
4. Finished: TensorFlow's later work waits for the second event, so the tensors may be used or freed.

The barrier is what lets a rank save its weights after another has failed. No GPU is ever given a transfer
that one of the ranks may not join, so none can be stuck behind it. A rank waits for the others on its host
instead, where it hears alarms. All groups share one stream, so no two communicators ever run at once.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf
from mpi4py import MPI

from mgpu.comm.addresses import address, on_gpu
from mgpu.comm.channel import Channel
from mgpu.comm.messages import Headers, poll, subgroup
from mgpu.comm.stream import Event, Stream
from mgpu.comm.transfers import Named, Ranks, pair

_HELPER_SECONDS = 2e-4


class _Group(NamedTuple):
    hosts: MPI.Intracomm
    channel: Channel


@dataclass(eq=False)
class _Transfer:
    hosts: MPI.Intracomm
    call: Callable[[Sequence[tf.Tensor]], None]
    """This gives the transfer to NCCL."""
    tensors: Sequence[tf.Tensor] = ()
    header: MPI.Request | None = None
    """Only a send has one."""
    arrival: Future[Named] | None = None
    """Only a receive has one."""
    future: Future[Any] | None = None
    """It names a receive or a collective for `finish`."""
    ready: Event | None = None
    barrier: MPI.Request | None = None
    ended: Event | None = None
    over: bool = False
    """Whether the host has seen it end."""


def _readable(tensor: tf.Tensor) -> tf.Tensor:
    """The same bytes on the GPU. TensorFlow keeps some tensors on the host, such as most of type int32."""
    if on_gpu(tensor):
        return tensor
    return tf.cast(tensor, tf.uint8) if tensor.dtype == tf.bool else tf.bitcast(tensor, tf.int8)


class StreamQueue:
    """A `TransferQueue` on a CUDA stream. While it waits for others it calls `listen`, which may raise."""

    def __init__(
        self, kind: Callable[[MPI.Intracomm, int], Channel], world: MPI.Intracomm, listen: Callable[[], None]
    ) -> None:
        self._kind, self._world, self._listen = kind, world, listen
        self._stream, self._headers = Stream(), Headers(world)
        self._groups: dict[Ranks, _Group] = {}
        self._unfinished = deque[_Transfer]()
        self._unallocated = deque[tuple[int, _Transfer]]()
        """Receives whose header has not arrived, with their senders."""
        self._lock = threading.Lock()
        """Guards the rest, which other threads use too."""
        self._unstarted, self._running = deque[_Transfer](), deque[_Transfer]()
        self._error: Exception | None = None
        self._last_seen: _Transfer | None = None
        self._help_wanted = threading.Event()
        threading.Thread(target=self._help, name="transfers", daemon=True).start()

    def connect(self, ranks: Ranks) -> None:
        self.drain()
        if hosts := subgroup(self._world, ranks):
            self._groups[ranks] = _Group(hosts, self._kind(hosts, self._stream.handle))

    def reduce_scatter(self, ranks: Ranks, whole: tf.Tensor, part: tf.Tensor) -> Future[Any]:
        hosts, channel = self._groups[ranks]
        return self._put_collective(hosts, channel.reduce_scatter, [_readable(whole), part])

    def all_gather(self, ranks: Ranks, whole: tf.Tensor, part: tf.Tensor) -> Future[Any]:
        hosts, channel = self._groups[ranks]
        return self._put_collective(hosts, channel.all_gather, [whole, _readable(part)])

    def _put_collective(
        self, hosts: MPI.Intracomm, call: Callable[..., None], tensors: list[tf.Tensor]
    ) -> Future[Any]:
        future = Future[Any]()
        self._put(_Transfer(hosts, lambda both: call(*both), future=future), tensors)
        return future

    def send(self, peer: int, tensors: Named) -> None:
        hosts, channel = self._groups[pair(self._world.rank, peer)]
        readable = [_readable(x) for x in tensors.values()]
        self._put(_Transfer(hosts, channel.send, header=self._headers.send(peer, tensors)), readable)

    def receive(self, peer: int) -> Future[Named]:
        hosts, channel = self._groups[pair(self._world.rank, peer)]
        arrival = Future[Named]()
        transfer = _Transfer(hosts, channel.receive, arrival=arrival, future=arrival)
        self._unallocated.append((peer, transfer))
        self._put(transfer, None)
        return arrival

    def _put(self, transfer: _Transfer, tensors: list[tf.Tensor] | None) -> None:
        self._stream.enter()
        if tensors is not None:
            self._make_ready(transfer, tensors)
        self._unfinished.append(transfer)
        with self._lock:
            self._forget_ended()
            self._unstarted.append(transfer)
        self.advance()
        self._call_for_help()

    def _make_ready(self, transfer: _Transfer, tensors: list[tf.Tensor]) -> None:
        for tensor in tensors:
            address(tensor)  # Remembered, so that no other thread has to call TensorFlow for it.
        transfer.tensors = tensors
        transfer.ready = self._stream.after_tensorflow()

    def advance(self) -> None:
        while self._unallocated and self._headers.arrived(self._unallocated[0][0]):
            peer, transfer = self._unallocated.popleft()
            assert transfer.arrival
            tensors = self._headers.allocate(peer)
            self._stream.enter()
            self._make_ready(transfer, list(tensors.values()))
            transfer.arrival.set_result(tensors)
            self._call_for_help()
        self._start_all()
        if self._error:
            raise self._error

    def _call_for_help(self) -> None:
        if self._unstarted and not self._help_wanted.is_set():
            self._help_wanted.set()

    def _help(self) -> None:
        """Starts the transfers for which another rank was late, while this one's step has gone on."""
        while self._help_wanted.wait():
            time.sleep(_HELPER_SECONDS)
            self._help_wanted.clear()
            if self._start_all():
                self._help_wanted.set()

    def _start_all(self) -> bool:
        """Starts all that can start now. Returns whether the next one lacks only the other ranks."""
        with self._lock:
            while self._unstarted and self._unstarted[0].ready is not None and not self._error:
                transfer = self._unstarted[0]
                try:
                    if transfer.barrier is None:
                        transfer.barrier = transfer.hosts.Ibarrier()
                    if not transfer.barrier.Test():
                        return True
                    self._start(transfer)
                except Exception as error:
                    self._error = error
            return False

    def _start(self, transfer: _Transfer) -> None:
        if transfer.header is not None:
            transfer.header.Wait()  # The receiver has read it.
        self._stream.enter()
        self._stream.hold_transfers(transfer.ready)
        transfer.call(transfer.tensors)
        transfer.ended = self._stream.after_transfers()
        self._running.append(self._unstarted.popleft())

    def _forget_ended(self) -> None:
        while self._running and self._stream.reached(self._running[0].ended):
            transfer = self._running.popleft()
            transfer.tensors, transfer.over = (), True
            self._stream.recycle(transfer.ready, transfer.ended)

    def finish(self, last: Future[Any] | None) -> None:
        wanted = (t for t in reversed(self._unfinished) if last is None or t.future is last)
        if (final := next(wanted, None)) is None:
            return

        def started() -> bool:
            self.advance()
            return final.ended is not None

        poll(started, meanwhile=self._listen)
        if not final.over:
            self._stream.enter()
            self._stream.hold_tensorflow(final.ended)
        while final in self._unfinished:
            transfer = self._unfinished.popleft()
            transfer.tensors, transfer.arrival, transfer.future = (), None, None

    def drain(self) -> None:
        def ended() -> bool:
            with self._lock:
                self._forget_ended()
                return not self._running

        self.finish(None)
        self._stream.enter()
        poll(ended)

    def stalled(self) -> bool:
        self._stream.enter()
        running = self._running.copy()  # Without the lock, which a call of NCCL may hold for long.
        oldest = next((transfer for transfer in running if not self._stream.reached(transfer.ended)), None)
        if oldest and not self._stream.reached(oldest.ready):  # The GPU is still computing.
            oldest = None
        before, self._last_seen = self._last_seen, oldest
        return oldest is not None and oldest is before

    def abandon(self) -> None:
        """A transfer that was announced stays with the helper, since the other ranks may yet start it."""
        with self._lock:
            self._unstarted = deque(t for t in self._unstarted if t.barrier is not None)
        self._unallocated.clear()
        self._unfinished.clear()

    def close(self) -> None:
        """The helper rests, since the queue has been drained."""
