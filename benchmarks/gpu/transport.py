"""Checks mgpu's NCCL transport on known values, with all ranks on one GPU. Argument: the number of ranks.

Needs CuPy, which stands in for TensorFlow. NCCL refuses two ranks on one GPU of one host, so each rank
claims a host of its own and the data goes through loopback sockets. That says nothing of NCCL's speed.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from mgpu.cluster import mpi
from mgpu.cluster.devices import visible_gpus
from mgpu.job import GPU_RESERVE
from mgpu.units import size

PART = 1 << 20


def values(rank: int, count: int, dtype: Any = np.float32) -> np.ndarray:
    """Whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(rank).integers(0, 1 << 16, count).astype(dtype)


def check_group(world: Any, ranks: tuple[int, ...]) -> None:
    import tensorflow as tf

    from mgpu.comm.buffers import view

    count, first = PART * len(ranks), PART * ranks.index(world.rank)
    total = sum(values(rank, count) for rank in ranks)
    own = np.split(total, len(ranks))[ranks.index(world.rank)]
    whole = tf.multiply(values(world.rank, count), 1)
    np.testing.assert_array_equal(world.summed(ranks, whole), own)
    world.reduce_scatter(ranks, whole, view(whole, first, PART))
    world.all_gather(ranks, whole, view(whole, first, PART))
    world.finish()
    np.testing.assert_array_equal(whole, total)

    bits = tf.constant(values(world.rank, count, np.uint16))
    world.all_gather(ranks, bits, view(bits, first, PART))
    world.finish()
    parts = [np.split(values(rank, count, np.uint16), len(ranks))[i] for i, rank in enumerate(ranks)]
    np.testing.assert_array_equal(bits, np.concatenate(parts))


def check_pair(world: Any, ranks: tuple[int, ...]) -> None:
    import tensorflow as tf

    for sender, receiver in (ranks, ranks[::-1]):
        message = {
            "large": values(sender, 6 * PART).reshape(2, 3, -1),
            "odd": values(sender, 7, np.uint16),
            "empty": values(sender, 0),
        }
        if world.rank == sender:
            world.send(receiver, {name: tf.constant(x) for name, x in message.items()})
            world.finish()
        else:
            found = world.wait(world.receive(sender))
            for name, x in message.items():
                np.testing.assert_array_equal(found[name], x, strict=True)


def rank_main(free_at_start: int) -> None:
    os.environ["NCCL_HOSTID"] = f"rank{os.environ['OMPI_COMM_WORLD_RANK']}"
    sys.path.insert(0, str(Path(__file__).with_name("stand_in")))
    import cupy

    from mgpu.comm.world import World

    world = World("nccl")

    def report(stage: str) -> None:
        pools = sum(world.share(cupy.get_default_memory_pool().total_bytes()))
        if world.rank == 0:
            outside = (free_at_start - visible_gpus()[0].free - pools) / world.size
            print(f"{stage}: {size(outside)} a rank outside the allocator, of {size(GPU_RESERVE)}")
        world.share(None)

    report("CUDA's context")
    everyone = tuple(range(world.size))
    pairs = [everyone[i : i + 2] for i in range(world.size - 1)]
    for ranks in dict.fromkeys([everyone, *pairs, everyone[::2], everyone[1::2]]):
        if len(ranks) > 1:
            start = time.perf_counter()
            world.connect([ranks])
            seconds = time.perf_counter() - start
            if world.rank in ranks:
                check_group(world, ranks)
                if ranks in pairs:
                    check_pair(world, ranks)
            report(f"ranks {ranks} are right, and connected in {seconds:.1f} s")
    world.close()


if __name__ == "__main__":
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        rank_main(int(sys.argv[1]))
    else:
        program = [sys.executable, "-u", "-m", "mpi4py", __file__, str(visible_gpus()[0].free)]
        sys.exit(subprocess.call(mpi.mpirun(int(sys.argv[1]), *program), env=mpi.environment()))
