"""Random numbers that do not depend on how the batch is split, or on whether XLA draws them.

Philox can start anywhere in its sequence, and gives the same bits on every device. So a rank draws just its
own rows' part of what one draw for the whole batch would give, and turns the bits into numbers as
TensorFlow's CPU kernels do.
"""

import math

import tensorflow as tf

from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition.graph import Node, Value

_MANTISSA_BITS = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}
_PHILOX, _AUTOMATIC = 1, 3
_BLOCK = 4
"""Philox makes this many words from each value of its counter."""
_STATELESS = {"RandomUniform": "StatelessRandomUniformV2", "RandomStandardNormal": "StatelessRandomNormalV2"}


def is_stateful_draw(node: Node) -> bool:
    return node.type in _STATELESS and node.outputs[0].dtype in _MANTISSA_BITS


def is_draw(node: Node) -> bool:
    """Whether `draw` can take its place."""
    if node.type not in _STATELESS.values() or node.outputs[0].dtype not in _MANTISSA_BITS:
        return False
    algorithm = node.inputs[3]
    return algorithm.node.type == "StatelessRandomGetAlg" or algorithm.constant() in (_PHILOX, _AUTOMATIC)


def _fresh_seed(seed: int, seed2: int) -> tf.Tensor:
    return tf.raw_ops.RandomUniformInt(shape=[2], minval=0, maxval=2**31 - 1, seed=seed, seed2=seed2)


def _from_seed(shape: tf.Tensor, seed: tf.Tensor, kind: str, dtype: tf.DType) -> tf.Tensor:
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    return getattr(tf.raw_ops, kind)(shape=shape, key=key, counter=counter, alg=_PHILOX, dtype=dtype)


def stateless(node: Node) -> tuple[Node, Value]:
    """For a draw that keeps its state in its kernel: the node that draws a seed, and the draw from that."""
    seeds = {name: node.attribute(name) for name in ("seed", "seed2")}
    seed = ir.apply(_fresh_seed, origin=node.origin, **seeds)
    kind, dtype = _STATELESS[node.type], node.outputs[0].dtype
    result = ir.apply(_from_seed, *node.inputs, seed, kind=kind, dtype=dtype, origin=node.origin)
    result.shape = node.outputs[0].shape
    return seed.node, result


def _uniform(words: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    scale = 1 << _MANTISSA_BITS[dtype]
    return tf.cast(tf.bitwise.bitwise_and(words, tf.constant(scale - 1, tf.uint32)), tf.float32) * (1 / scale)


def _normal(words: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """The numbers at these places, by Box and Muller's method, which makes two from each pair of words."""
    first, second = (_uniform(tf.gather(words, places // 2 * 2 + i), tf.float32) for i in (0, 1))
    radius, angle = tf.sqrt(-2 * tf.math.log(tf.maximum(first, 1e-7))), 2 * math.pi * second
    return radius * tf.where(tf.equal(places % 2, 0), tf.sin(angle), tf.cos(angle))


def draw(
    shape: tf.Tensor,
    key: tf.Tensor,
    counter: tf.Tensor,
    first_row: tf.Tensor,
    rows: tf.Tensor,
    kind: str,
    dtype: tf.DType,
) -> tf.Tensor:
    """A tensor of `shape` that stands for so many `rows`, from `first_row` of the batch on."""
    count = tf.cast(tf.reduce_prod(shape), tf.int32)
    start = first_row * tf.cast(count // rows, tf.int64)
    counter = tf.bitcast(tf.bitcast(counter, tf.int64) + tf.pad([start // _BLOCK], [[0, 1]]), tf.uint64)
    words = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[(count // _BLOCK + 2) * _BLOCK], key=key, counter=counter, alg=_PHILOX, dtype=tf.uint32
    )
    # The spare words go at once, since the planner can read only sizes that are multiples of the rows.
    if kind == "StatelessRandomUniformV2":
        own = _uniform(tf.slice(words, [tf.cast(start % _BLOCK, tf.int32)], [count]), dtype)
    else:
        own = _normal(words, start % _BLOCK + tf.range(tf.cast(count, tf.int64)))
    return tf.cast(tf.reshape(own, shape), dtype)
