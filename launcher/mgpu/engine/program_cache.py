"""Taking turns to compile, so that one rank fills the cache on disk and the others load from it."""

import fcntl
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mgpu.comm.world import World
from mgpu.worker.device_setup import program_folder


class Turns:
    """A lock for each graph, held by the rank that compiles it."""

    def __init__(self, world: World, stage: int) -> None:
        """All ranks call this together. Those of one launch and one stage run the same programs."""
        self._world, self._group = world, f"{world.share(uuid.uuid4())[0]} {stage}"

    @contextmanager
    def turn(self, graph: str) -> Iterator[None]:
        """Surrounds the first run of a graph. On a file system without locks, all ranks compile."""
        folder = program_folder()
        if folder is None:
            yield
            return
        # Compiling may wait for the GPU, so no transfer may depend on a rank that is waiting for its turn.
        self._world.drain()
        with (folder / "lock").open("a") as file:
            with suppress(OSError):  # Each graph locks a byte of its own in this empty file.
                fcntl.lockf(file, fcntl.LOCK_EX, 1, zlib.crc32(f"{self._group} {graph}".encode()))
            yield
