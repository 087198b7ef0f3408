"""The world's transfers in a form that can be recorded. A group of one rank needs none."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from fractions import Fraction
from typing import Any

import tensorflow as tf

from mgpu.comm.buffers import empty
from mgpu.comm.world import Ranks, World
from mgpu.engine.fast_call import FastCall
from mgpu.engine.flat_params import Bucket
from mgpu.engine.recording import on_host


@functools.cache
def _allocator(factor: Fraction, dtype: tf.DType, rank: int) -> FastCall:
    """Makes room for a tensor with `factor` times the rows of its input. In a graph, that costs no call."""

    def allocate(x: tf.Tensor) -> tf.Tensor:
        rows, *others = tf.unstack(tf.shape(x))
        return empty([rows * factor.numerator // factor.denominator, *others], dtype)

    return FastCall(allocate)


def reduce_scatter(world: World, ranks: Ranks, whole: tf.Tensor) -> tf.Tensor:
    """As `World.reduce_scatter`."""
    if len(ranks) == 1:
        return whole
    (part,) = _allocator(Fraction(1, len(ranks)), whole.dtype, len(whole.shape))(whole)
    on_host(functools.partial(_now, world, world.start_reduce_scatter, ranks), whole, part)
    return part


def all_gather(world: World, ranks: Ranks, part: tf.Tensor) -> tf.Tensor:
    """As `World.all_gather`."""
    if len(ranks) == 1:
        return part
    (whole,) = _allocator(Fraction(len(ranks)), part.dtype, len(part.shape))(part)
    on_host(functools.partial(_now, world, world.start_all_gather, ranks), whole, part)
    return whole


def _now(world: World, collective: Callable[..., object], ranks: Ranks, *tensors: tf.Tensor) -> None:
    collective(ranks, *tensors)
    world.finish()


class Overlapped:
    """A transfer that runs beside the device's work, from now until `finish`."""

    def __init__(self, world: World, start: Callable[..., Future[Any]], *tensors: tf.Tensor) -> None:
        self._world, self._start = world, start
        on_host(self._queue, *tensors)

    def _queue(self, *tensors: tf.Tensor) -> None:
        self._future = self._start(*tensors)

    def finish(self) -> None:
        on_host(lambda: self._world.finish(self._future))


def sum_gradients(world: World, bucket: Bucket) -> None:
    if bucket.replicated:
        on_host(lambda: world.start_reduce_scatter(bucket.holders, bucket.gradients, bucket.own_gradients))


def share_weights(world: World, bucket: Bucket) -> None:
    if bucket.replicated:
        on_host(lambda: world.start_all_gather(bucket.holders, bucket.weights, bucket.own_weights))


def finish(world: World) -> None:
    if world.size > 1:
        on_host(world.finish)
