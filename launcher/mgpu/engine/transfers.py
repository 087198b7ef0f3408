"""The world's transfers in a form that can be recorded. A group of one rank needs none."""

from collections.abc import Callable

import tensorflow as tf

from mgpu.comm.world import Ranks, World
from mgpu.engine.recording import on_host
from mgpu.engine.store import Bucket


def _exchanged(exchange: Callable[[Ranks, tf.Tensor], tf.Tensor], ranks: Ranks, x: tf.Tensor) -> tf.Tensor:
    if len(ranks) == 1:
        return x
    like = tf.TensorSpec([None, *x.shape[1:]], x.dtype)
    return on_host(lambda x: [exchange(ranks, x)], x, results=[like])[0]


def summed(world: World, ranks: Ranks, whole: tf.Tensor) -> tf.Tensor:
    return _exchanged(world.summed, ranks, whole)


def gathered(world: World, ranks: Ranks, part: tf.Tensor) -> tf.Tensor:
    return _exchanged(world.gathered, ranks, part)


def sum_gradients(world: World, bucket: Bucket) -> None:
    if len(bucket.holders) > 1:
        on_host(lambda: world.reduce_scatter(bucket.holders, bucket.gradients, bucket.own_gradients))


def share_weights(world: World, bucket: Bucket) -> None:
    if len(bucket.holders) > 1:
        on_host(lambda: world.all_gather(bucket.holders, bucket.weights, bucket.own_weights))


def finish(world: World) -> None:
    if world.size > 1:
        on_host(world.finish)
