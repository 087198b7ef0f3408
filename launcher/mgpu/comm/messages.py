"""What the ranks' hosts say to each other about transfers, through MPI, and how they wait for it."""

import time
from collections.abc import Callable

from mpi4py import MPI

from mgpu.comm.buffers import empty
from mgpu.comm.transfers import Named, Ranks


def poll(done: Callable[[], bool], meanwhile: Callable[[], None] = lambda: None) -> None:
    """Waits without spinning, as MPI's own waits do, so that the core is free for a thread with work."""
    start = time.perf_counter()
    while not done():
        meanwhile()
        waited = time.perf_counter() - start
        if waited > 1e-4:
            time.sleep(min(waited / 16, 1e-3))


def subgroup(world: MPI.Intracomm, ranks: Ranks) -> MPI.Intracomm | None:
    return world.Create_group(world.group.Incl(ranks)) if world.rank in ranks else None


class Headers:
    """Messages that tell a receiver the names, shapes and types of the tensors that it is about to get."""

    def __init__(self, world: MPI.Intracomm) -> None:
        self._comm = world.Dup()

    def send(self, peer: int, tensors: Named) -> MPI.Request:
        return self._comm.isend({name: (x.shape.as_list(), x.dtype) for name, x in tensors.items()}, peer)

    def arrived(self, peer: int) -> bool:
        return self._comm.Iprobe(peer)

    def allocate(self, peer: int) -> Named:
        """Room for the tensors of the peer's next header."""
        return {name: empty(*spec) for name, spec in self._comm.recv(source=peer).items()}
