"""Checks mgpu's NCCL transport's values and order, with all ranks on one GPU. Argument: the number of ranks.

Needs CuPy, which stands in for TensorFlow. NCCL refuses two ranks on one GPU of one host, so each rank
claims a host of its own and the data goes through loopback sockets. That says nothing of NCCL's speed.
"""

import importlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from mgpu.cluster import mpi
from mgpu.cluster.devices import visible_gpus
from mgpu.units import size

PART = 1 << 20
SPIN = 'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }'
SPIN_CYCLES = 1 << 30
"""About half a second."""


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
    np.testing.assert_array_equal(world.reduce_scatter(ranks, whole), own)
    world.start_reduce_scatter(ranks, whole, view(whole, first, PART))
    world.start_all_gather(ranks, whole, view(whole, first, PART))
    world.finish()
    np.testing.assert_array_equal(whole, total)

    bits = tf.constant(values(world.rank, count, np.uint16))
    world.start_all_gather(ranks, bits, view(bits, first, PART))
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


def raced(world: Any) -> tuple[bool, float]:
    """Sums a buffer that rank 0's GPU writes late, and that every GPU reads and overwrites right afterwards.

    Returns whether all ranks read the right sum, and the longest time that a host spent on the transfer.
    """
    import cupy
    import tensorflow as tf

    from mgpu.comm.buffers import view

    everyone = tuple(range(world.size))
    own = tf.constant(values(world.rank, PART * world.size))
    whole = tf.constant(np.zeros(PART * world.size, np.float32))
    part, seen = view(whole, PART * world.rank, PART), tf.constant(np.zeros(PART, np.float32))
    spin, other_stream = cupy.RawKernel(SPIN, "spin"), cupy.cuda.Stream(non_blocking=True)
    spin.compile()
    cupy.cuda.Device().synchronize()
    world.share(None)

    with tf.STREAM:
        if world.rank == 0:
            spin((1,), (1,), (np.int64(SPIN_CYCLES),))
        cupy.copyto(whole.array, own.array)
    start = time.perf_counter()
    world.start_reduce_scatter(everyone, whole, part)
    world.finish()
    seconds = time.perf_counter() - start
    with other_stream:  # Like TensorFlow's streams for copies.
        cupy.copyto(seen.array, part.array)
        whole.array.data.memset_async(0, whole.array.nbytes)

    world.drain()
    cupy.cuda.Device().synchronize()
    expected = np.split(sum(values(rank, PART * world.size) for rank in everyone), world.size)[world.rank]
    return all(world.share(np.array_equal(seen, expected))), max(world.share(seconds))


def check_order(world: Any) -> None:
    """The sum must be right as the transport is, and wrong without either of its two waits."""
    from mgpu.comm.stream import Stream

    def tell(text: str) -> None:
        if world.rank == 0:
            print(text)

    right, seconds = raced(world)
    assert right, "a transfer was not ordered against the work around it"
    tell(f"ordered after a producer that takes half a second, and the host spent {seconds * 1000:.2f} ms")
    for wait in ("hold_transfers", "hold_tensorflow"):
        with patch.object(Stream, wait, lambda stream, event: None):
            right, _ = raced(world)
        # On an old driver the host waits for the producer, which makes the first wait spare.
        tell(f"without {wait}: {'right by chance, so this check proves little' if right else 'wrong'}")


def rank_main(free_at_start: int) -> None:
    os.environ["NCCL_HOSTID"] = f"rank{os.environ['OMPI_COMM_WORLD_RANK']}"
    sys.path.insert(0, str(Path(__file__).with_name("stand_in")))
    sys.modules["mgpu.comm.addresses"] = importlib.import_module("addresses")
    import cupy

    from mgpu.comm.world import World

    world = World("nccl")

    def report(stage: str) -> None:
        pools = sum(world.share(cupy.get_default_memory_pool().total_bytes()))
        if world.rank == 0:
            outside = (free_at_start - visible_gpus()[0].free - pools) / world.size
            print(f"{stage}: {size(outside)} a rank outside the allocator")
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
    check_order(world)
    world.close()


if __name__ == "__main__":
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        rank_main(int(sys.argv[1]))
    else:
        program = [sys.executable, "-u", "-m", "mpi4py", __file__, str(visible_gpus()[0].free)]
        sys.exit(subprocess.call(mpi.mpirun(int(sys.argv[1]), *program), env=mpi.environment()))
