"""The GPU transport: NCCL on the addresses of TensorFlow's tensors, with no copy through the host."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from mpi4py import MPI
from nccl.bindings import nccl

from mgpu.comm import TransportOutOfMemory
from mgpu.comm.addresses import address
from mgpu.comm.stream_queue import StreamQueue

_BYTE, _FLOAT, _SUM = nccl.DataType.Uint8, nccl.DataType.Float32, nccl.RedOp.Sum
_ABOUT_MEMORY = re.compile("out of memory|Failed to CUDA [cm]alloc")


def open_queue(world: MPI.Intracomm, listen: Callable[[], None]) -> StreamQueue:
    return StreamQueue(NcclChannel, world, listen)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except nccl.NCCLError as error:
        # The status only says that some call of CUDA failed. The last warning says how.
        warning = nccl.get_last_error(nccl.Comm())
        if error.status == nccl.Result.UnhandledCudaError and _ABOUT_MEMORY.search(warning):
            raise TransportOutOfMemory(f"NCCL ran out of the GPU's memory: {warning}") from error
        raise RuntimeError(f"NCCL failed with {error}. {warning}") from error


def _bytes(tensor: tf.Tensor) -> int:
    return tensor.shape.num_elements() * tensor.dtype.size


class NcclChannel:
    """A `Channel` whose calls only queue the transfer on a stream."""

    def __init__(self, group: MPI.Intracomm, stream: int) -> None:
        token = group.bcast(bytes(_call(nccl.get_unique_id)) if group.rank == 0 else None)
        self._comm = _call(nccl.comm_init_rank_scalable, group.size, group.rank, 1, bytearray(token), 0)
        self._stream, self._other = stream, 1 - group.rank

    def reduce_scatter(self, whole: tf.Tensor, part: tf.Tensor) -> None:
        source, target, count = address(whole), address(part), _bytes(part) // tf.float32.size
        _call(nccl.reduce_scatter, source, target, count, _FLOAT, _SUM, self._comm, self._stream)

    def all_gather(self, whole: tf.Tensor, part: tf.Tensor) -> None:
        _call(nccl.all_gather, address(part), address(whole), _bytes(part), _BYTE, self._comm, self._stream)

    def send(self, tensors: Sequence[tf.Tensor]) -> None:
        self._grouped(nccl.send, tensors)

    def receive(self, tensors: Sequence[tf.Tensor]) -> None:
        self._grouped(nccl.recv, tensors)

    def _grouped(self, function: Callable[..., None], tensors: Sequence[tf.Tensor]) -> None:
        _call(nccl.group_start)
        for x in tensors:
            if size := _bytes(x):  # An empty tensor has no address.
                _call(function, address(x), size, _BYTE, self._other, self._comm, self._stream)
        _call(nccl.group_end)
