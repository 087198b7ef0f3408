"""Every kind of transfer, checked on known values and timed."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mgpu.comm import ALIGNMENT
from mgpu.comm.buffers import zeros
from mgpu.comm.world import World

_REPEATS = 5


class Result(NamedTuple):
    """Whether one kind of transfer gave the right values, and how fast it was."""

    operation: str
    wrong: list[int]
    """The ranks that ended with wrong values."""
    rate: float
    """Bytes that each sender passes on in a second."""


def _values(ranks: list[int], count: int) -> np.ndarray:
    """The sum of these ranks' values: whole numbers, exact in bfloat16, that repeat with a prime period."""
    period = sum(np.random.default_rng(rank).integers(1, 256, 10007) for rank in ranks)
    return np.resize(np.asarray(period, np.float32), count)


def _seconds(world: World, transfer: Callable[[], object]) -> float:
    """The slowest rank's time, in the fastest of a few rounds."""
    rounds = []
    for _ in range(_REPEATS):
        world.share(None)
        start = time.perf_counter()
        transfer()
        world.drain()
        rounds.append(max(world.share(time.perf_counter() - start)))
    return min(rounds)


def _wrong(world: World, found: tf.Tensor | None, expected: np.ndarray) -> list[int]:
    right = found is None or np.array_equal(np.asarray(found, np.float32), expected)
    return [rank for rank, theirs in enumerate(world.share(right)) if not theirs]


def _reduce_scatter(world: World, count: int) -> Result:
    everyone = tuple(range(world.size))
    whole, part = _tensor(world.rank, count * world.size, tf.float32), zeros([count], tf.float32)
    seconds = _seconds(world, lambda: world.start_reduce_scatter(everyone, whole, part))
    expected = np.split(_values(list(everyone), count * world.size), world.size)[world.rank]
    return Result("reduce-scatter", _wrong(world, part, expected), 4 * count * (world.size - 1) / seconds)


def _all_gather(world: World, count: int, dtype: tf.DType) -> Result:
    everyone = tuple(range(world.size))
    whole, part = zeros([count * world.size], dtype), _tensor(world.rank, count, dtype)
    seconds = _seconds(world, lambda: world.start_all_gather(everyone, whole, part))
    wrong = _wrong(world, whole, np.concatenate([_values([rank], count) for rank in everyone]))
    return Result(f"all-gather, {dtype.name}", wrong, dtype.size * count * (world.size - 1) / seconds)


def _send(world: World, sender: int, receiver: int, count: int) -> Result:
    message = {"x": _tensor(sender, count, tf.float32)} if world.rank == sender else {}
    arrived: dict[str, tf.Tensor] = {}

    def transfer() -> None:
        if world.rank == sender:
            world.send(receiver, message)
        elif world.rank == receiver:
            arrived.update(world.wait(world.receive(sender)))

    seconds = _seconds(world, transfer)
    wrong = _wrong(world, arrived.get("x"), _values([sender], count))
    return Result(f"send, {sender} to {receiver}", wrong, 4 * count / seconds)


def _tensor(rank: int, count: int, dtype: tf.DType) -> tf.Tensor:
    """The rank's values on its device, where a constant need not be."""
    return tf.cast(tf.multiply(_values([rank], count), 1), dtype)


def measure(world: World, whole_bytes: int) -> Iterator[Result]:
    """All ranks call this together. Sends go round a ring, each rank to the next."""
    count = whole_bytes // 4 // world.size // ALIGNMENT * ALIGNMENT
    ring = [(rank, (rank + 1) % world.size) for rank in range(world.size)]
    world.connect([tuple(range(world.size)), *(tuple(sorted(link)) for link in ring)])
    yield _reduce_scatter(world, count)
    for dtype in (tf.float32, tf.bfloat16):
        yield _all_gather(world, count, dtype)
    for sender, receiver in ring:
        yield _send(world, sender, receiver, whole_bytes // 16)
