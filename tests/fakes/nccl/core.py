"""A stand-in for nccl4py that moves host memory through MPI, by NCCL's documented rules."""

import contextlib
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from mpi4py import MPI

SUM = "sum"
group = contextlib.nullcontext
UniqueId = SimpleNamespace(from_bytes=lambda token: Path(token.decode()))


def get_unique_id():
    return tempfile.mkdtemp().encode()


def _array(buffer):
    return np.asarray(SimpleNamespace(__array_interface__=buffer.__cuda_array_interface__, owner=buffer))


class Communicator:
    @classmethod
    def init(cls, nranks, rank, unique_id):
        (unique_id / f"{rank}-{MPI.COMM_WORLD.rank}").touch()
        while len(names := sorted(path.name for path in unique_id.iterdir())) < nranks:
            time.sleep(0.01)
        self = cls()
        self._comm = MPI.COMM_WORLD.Create_group(
            MPI.COMM_WORLD.group.Incl([int(n.split("-")[1]) for n in names])
        )
        self.rank = rank
        return self

    def reduce_scatter(self, sendbuf, recvbuf, op, *, stream):
        whole, part = _array(sendbuf), _array(recvbuf)
        assert op == SUM and whole.dtype == part.dtype and whole.size == part.size * self._comm.size
        stream.queued.append(lambda: self._comm.Reduce_scatter_block(whole.copy(), part))

    def allgather(self, sendbuf, recvbuf, *, stream):
        part, whole = _array(sendbuf), _array(recvbuf)
        assert whole.dtype == part.dtype and whole.size == part.size * self._comm.size
        stream.queued.append(lambda: self._comm.Allgather(part.copy(), whole))

    def send(self, sendbuf, peer, *, stream):
        stream.queued.append(lambda: self._comm.Ssend(_array(sendbuf), peer))

    def recv(self, recvbuf, peer, *, stream):
        stream.queued.append(lambda: self._comm.Recv(_array(recvbuf), peer))
