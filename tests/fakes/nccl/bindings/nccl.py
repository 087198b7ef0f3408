"""A stand-in for NCCL that moves host memory through MPI, by NCCL's documented rules.

It checks the values that the transport delivers, which the null GPU cannot. That one checks their order.
"""

import ctypes
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from mpi4py import MPI

DataType = SimpleNamespace(Uint8=np.uint8, Float32=np.float32)
RedOp = SimpleNamespace(Sum=MPI.SUM)


class NCCLError(Exception):
    pass


def _array(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * dtype().itemsize)).from_address(address), dtype)


def get_unique_id():
    return tempfile.mkdtemp().encode()


def comm_init_rank_scalable(size, rank, id_count, ids, config):
    folder = Path(ids.decode())
    (folder / f"{rank}-{MPI.COMM_WORLD.rank}").touch()
    while len(names := sorted(path.name for path in folder.iterdir())) < size:
        time.sleep(0.01)
    return MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl([int(n.split("-")[1]) for n in names]))


def reduce_scatter(source, target, count, dtype, operation, comm, stream):
    whole = _array(source, count * comm.size, dtype).copy()
    comm.Reduce_scatter_block(whole, _array(target, count, dtype), operation)


def all_gather(source, target, count, dtype, comm, stream):
    comm.Allgather(_array(source, count, dtype).copy(), _array(target, count * comm.size, dtype))


def send(source, count, dtype, peer, comm, stream):
    comm.Ssend(_array(source, count, dtype), peer)


def recv(target, count, dtype, peer, comm, stream):
    comm.Recv(_array(target, count, dtype), peer)


def group_start():
    pass


def group_end():
    pass
