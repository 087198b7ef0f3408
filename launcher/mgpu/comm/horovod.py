"""The Horovod transport. Its results are new tensors, so they are made in chunks and copied into place."""

import itertools
from collections.abc import Callable, Sequence

import horovod.tensorflow as hvd
import tensorflow as tf
from mpi4py import MPI

from mgpu.comm import ALIGNMENT
from mgpu.comm.addresses import on_gpu
from mgpu.comm.buffers import view, write
from mgpu.comm.host_queue import HostQueue

_CPU_CHUNK, _GPU_CHUNK = 1 << 20, 1 << 24
"""Elements of the whole buffer in one call. Each call takes a cycle of Horovod's, which lasts a millisecond
or more. A GPU moves tens of megabytes in that time, and has room for a copy of them."""


def open_queue(world: MPI.Intracomm, listen: Callable[[], None]) -> HostQueue:
    return HostQueue(HorovodTransport, world, listen)


class HorovodTransport:
    """A `Transport` that opens a Horovod process set for each group of ranks."""

    def __init__(self, world: MPI.Intracomm) -> None:
        hvd.init(comm=world, process_sets="dynamic")

    def channel(self, ranks: tuple[int, ...]) -> "HorovodChannel | None":
        members = hvd.global_process_set if len(ranks) == hvd.size() else hvd.add_process_set(ranks)
        return HorovodChannel(members) if members.included() else None

    def close(self) -> None:
        hvd.shutdown()


def _flat(x: tf.Tensor) -> tf.Tensor:
    """Horovod has no bfloat16, but can move the same bits as float16."""
    return tf.reshape(tf.bitcast(x, tf.float16) if x.dtype == tf.bfloat16 else x, [-1])


class HorovodChannel:
    """A `Channel` over one Horovod process set."""

    def __init__(self, members: hvd.ProcessSet) -> None:
        self._members, self._size, self._rank = members, members.size(), members.rank()
        # Horovod caches its negotiations by name, and needs those in flight to differ.
        self._names = itertools.cycle([f"mgpu_{members.process_set_id}_{i}" for i in range(2)])

    def _ranges(self, part: tf.Tensor) -> list[tuple[int, int]]:
        """Starts and counts within a part. One that is not aligned has no views, so it goes whole."""
        count, chunk = len(part), _GPU_CHUNK if on_gpu(part) else _CPU_CHUNK
        step = count if count % ALIGNMENT else chunk // self._size // ALIGNMENT * ALIGNMENT
        return [(start, min(step, count - start)) for start in range(0, count, step)]

    def reduce_scatter(self, whole: tf.Tensor, part: tf.Tensor) -> None:
        parts, part = tf.reshape(whole, [self._size, -1]), _flat(part)
        for start, count in self._ranges(part):
            chunk, name = parts[:, start : start + count], next(self._names)
            write(
                view(part, start, count),
                hvd.reducescatter(chunk, op=hvd.Sum, process_set=self._members, name=name),
            )

    def all_gather(self, whole: tf.Tensor, part: tf.Tensor) -> None:
        whole, part = _flat(whole), _flat(part)
        for start, count in self._ranges(part):
            gathered = hvd.allgather(
                part[None, start : start + count], process_set=self._members, name=next(self._names)
            )
            if count == len(part):
                write(whole, gathered)
            else:
                for rank in range(self._size):
                    write(view(whole, rank * len(part) + start, count), gathered[rank])

    # Horovod has no send or receive. A broadcast between two ranks does the same.
    def send(self, tensors: Sequence[tf.Tensor]) -> None:
        for x in tensors:
            self._broadcast(x, self._rank)

    def receive(self, tensors: Sequence[tf.Tensor]) -> None:
        for x in tensors:
            write(_flat(x), self._broadcast(x, 1 - self._rank))

    def _broadcast(self, x: tf.Tensor, sender: int) -> tf.Tensor:
        root = self._members.ranks[sender]
        return hvd.broadcast(_flat(x), root, process_set=self._members, name=next(self._names))
