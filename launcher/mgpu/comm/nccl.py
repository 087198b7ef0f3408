"""The GPU transport: NCCL on the addresses of TensorFlow's tensors, with no copy through the host.

Taking an address waits for TensorFlow's stream and each call waits for NCCL's, which orders the two.
"""

from collections.abc import Sequence

import nccl.core as nccl
import tensorflow as tf
from cuda.core import Device, Stream
from mpi4py import MPI

from mgpu.comm.buffers import Memory
from mgpu.comm.mpi import subgroup


class NcclTransport:
    def __init__(self, world: MPI.Intracomm) -> None:
        self._world = world
        device = Device(0)  # The only one that this rank sees. TensorFlow shares its primary context.
        device.set_current()
        self._stream = device.create_stream()

    def channel(self, ranks: tuple[int, ...]) -> "NcclChannel | None":
        comm = subgroup(self._world, ranks)
        if comm is None:
            return None
        token = comm.bcast(bytes(nccl.get_unique_id()) if comm.rank == 0 else None)
        communicator = nccl.Communicator.init(comm.size, comm.rank, nccl.UniqueId.from_bytes(token))
        return NcclChannel(communicator, self._stream)

    def close(self) -> None:
        """Nothing runs in the background."""


class NcclChannel:
    def __init__(self, communicator: nccl.Communicator, stream: Stream) -> None:
        self._comm, self._stream = communicator, stream

    def reduce_scatter(self, whole: tf.Tensor, part: tf.Tensor) -> None:
        self._comm.reduce_scatter(Memory(whole, "<f4"), Memory(part, "<f4"), nccl.SUM, stream=self._stream)
        self._stream.sync()

    def all_gather(self, whole: tf.Tensor, part: tf.Tensor) -> None:
        self._comm.allgather(Memory(part), Memory(whole), stream=self._stream)
        self._stream.sync()

    def send(self, tensors: Sequence[tf.Tensor]) -> None:
        self._grouped("send", tensors)

    def receive(self, tensors: Sequence[tf.Tensor]) -> None:
        self._grouped("recv", tensors)

    def _grouped(self, operation: str, tensors: Sequence[tf.Tensor]) -> None:
        # An empty tensor has no address, and nccl4py looks up the device of each one that it is given.
        buffers = [Memory(x) for x in tensors if x.shape.num_elements()]
        with nccl.group():
            for buffer in buffers:
                getattr(self._comm, operation)(buffer, 1 - self._comm.rank, stream=self._stream)
        self._stream.sync()
