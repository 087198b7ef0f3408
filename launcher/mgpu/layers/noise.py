"""Random numbers that depend on the example and the site, never on the device or the batch's split.

`noise` is the batch's NOISE field: one key a row. TensorFlow's stateless generators take one key a call.
"""

import zlib

import keras
import tensorflow as tf

from mgpu.layers.tracing import kernel


def at_site(noise: tf.Tensor, site: str) -> tf.Tensor:
    """Keys of their own for one use in the model."""
    return tf.bitwise.bitwise_xor(noise, tf.constant(zlib.crc32(site.encode()), tf.int64))


def at_time(keys: tf.Tensor, time: tf.Tensor) -> tf.Tensor:
    """Keys of their own for each `time`, which broadcasts against them."""
    return keys + tf.cast(time, tf.int64) * 0x9E3779B1


def over_time(keys: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """[time, rows] keys for a sequence."""
    return at_time(keys, tf.range(keras.ops.shape(like)[0])[:, None])


def hashed(keys: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
    """[..., features] in [0, 1): MurmurHash3's finaliser over each key, and again with a feature's number."""

    def mix(x: tf.Tensor) -> tf.Tensor:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift)) * tf.constant(factor, tf.uint32)
        return x

    rows = mix(tf.cast(keys, tf.uint32))
    bits = mix(tf.bitwise.bitwise_xor(rows[..., None], mix(tf.cast(features + 1, tf.uint32))))
    return tf.cast(tf.bitwise.right_shift(bits, 8), tf.float32) * 2.0**-24


def uniform(keys: tf.Tensor, width: int) -> tf.Tensor:
    """[..., width] in (0, 1)."""
    return tf.maximum(kernel(hashed)(keys, tf.range(width, dtype=tf.int64)), 2.0**-25)


def normal(keys: tf.Tensor, width: int) -> tf.Tensor:
    return tf.math.ndtri(uniform(keys, width))


def draw(keys: tf.Tensor, logits: tf.Tensor, temperature: tf.Tensor) -> tf.Tensor:
    """An id from softmax(logits / temperature), by the Gumbel trick. At 0 it is the likeliest."""
    gumbel = -tf.math.log(-tf.math.log(uniform(keys, logits.shape[-1])))
    return tf.argmax(logits + temperature * gumbel, -1, tf.int32)
