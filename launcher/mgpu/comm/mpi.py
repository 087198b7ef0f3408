"""The CPU transport: MPI, straight from and into TensorFlow's memory."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from mpi4py import MPI

from mgpu.comm.buffers import HostMemory
from mgpu.comm.host_queue import HostQueue
from mgpu.comm.messages import poll, subgroup

_CHUNK_BYTES = 1 << 20
"""Small enough to be summed while in cache, and far below MPI's 32-bit counts."""


def open_queue(world: MPI.Intracomm, listen: Callable[[], None]) -> HostQueue:
    return HostQueue(MpiTransport, world, listen)


def _chunks(array: np.ndarray) -> list[np.ndarray]:
    step = _CHUNK_BYTES // array.itemsize
    return [array[start : start + step] for start in range(0, len(array), step)]


class MpiTransport:
    """Moves tensors between CPU ranks, through MPI."""

    def __init__(self, world: MPI.Intracomm) -> None:
        self._world = world

    def channel(self, ranks: tuple[int, ...]) -> "MpiChannel | None":
        comm = subgroup(self._world, ranks)
        return None if comm is None else MpiChannel(comm)

    def close(self) -> None:
        """Nothing runs in the background."""


class MpiChannel:
    """Pairwise exchanges. MPI's own reduce-scatter would copy the whole buffer outside the memory cap."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._scratch = np.empty(_CHUNK_BYTES // 4, np.float32)

    def _post(self, array: np.ndarray, peer: int) -> list[MPI.Request]:
        return [self._comm.Issend(chunk, peer) for chunk in _chunks(array)]

    def _fetch(self, array: np.ndarray, peer: int) -> None:
        for chunk in _chunks(array):
            poll(self._comm.Irecv(chunk, peer).Test)

    @staticmethod
    def _finish(requests: list[MPI.Request]) -> None:
        for request in requests:
            poll(request.Test)

    def _others(self) -> list[int]:
        return [(self._comm.rank + shift) % self._comm.size for shift in range(1, self._comm.size)]

    def reduce_scatter(self, whole: tf.Tensor, part: tf.Tensor) -> None:
        parts = np.asarray(HostMemory(whole, "<f4")).reshape(self._comm.size, -1)
        total = np.asarray(HostMemory(part, "<f4"))
        sends = [request for peer in self._others() for request in self._post(parts[peer], peer)]
        total[:] = parts[self._comm.rank]
        for peer in self._others():
            for chunk in _chunks(total):
                self._fetch(self._scratch[: len(chunk)], peer)
                with np.errstate(all="ignore"):  # The optimizer deals with float16's overflows.
                    chunk += self._scratch[: len(chunk)]
        self._finish(sends)

    def all_gather(self, whole: tf.Tensor, part: tf.Tensor) -> None:
        parts, own = np.asarray(HostMemory(whole)).reshape(self._comm.size, -1), np.asarray(HostMemory(part))
        sends = [request for peer in self._others() for request in self._post(own, peer)]
        parts[self._comm.rank] = own
        for peer in self._others():
            self._fetch(parts[peer], peer)
        self._finish(sends)

    def send(self, tensors: Sequence[tf.Tensor]) -> None:
        peer = 1 - self._comm.rank
        self._finish([request for x in tensors for request in self._post(np.asarray(HostMemory(x)), peer)])

    def receive(self, tensors: Sequence[tf.Tensor]) -> None:
        for x in tensors:
            self._fetch(np.asarray(HostMemory(x)), 1 - self._comm.rank)
