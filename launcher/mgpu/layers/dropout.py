"""Dropout whose masks depend on the example and the site, never on the device or the batch's split."""

import zlib

import tensorflow as tf

from mgpu.layers.tracing import kernel


def _uniform(keys: tf.Tensor, site: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
    # TensorFlow's stateless generators take one key a call. This takes one a row: two rounds of
    # MurmurHash3's finaliser, over the row's key and then the feature's number.
    def mix(x: tf.Tensor) -> tf.Tensor:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift)) * tf.constant(factor, tf.uint32)
        return x

    rows = mix(tf.cast(tf.bitwise.bitwise_xor(keys, site), tf.uint32))
    bits = mix(tf.bitwise.bitwise_xor(rows[:, None], mix(tf.cast(features + 1, tf.uint32))))
    return tf.cast(tf.bitwise.right_shift(bits, 8), tf.float32) * 2.0**-24


def keep_mask(noise: tf.Tensor, site: str, width: int, rate: float) -> tf.Tensor:
    """[rows, width]: which features each example keeps at `site`. `noise` is the batch's NOISE field."""
    key = tf.constant(zlib.crc32(site.encode()), tf.int64)
    return kernel(_uniform)(noise, key, tf.range(width, dtype=tf.int64)) >= rate


def drop(x: tf.Tensor, keep: tf.Tensor | None, rate: float) -> tf.Tensor:
    """Applies a mask of `keep_mask` to [..., rows, width]."""
    if keep is None:
        return x
    # 1 / (1 - rate) is not exact in 16 bits, and its error would bias every activation.
    exact = tf.float64 if x.dtype == tf.float64 else tf.float32
    return tf.cast(tf.cast(x, exact) * (tf.cast(keep, exact) / (1 - rate)), x.dtype)
