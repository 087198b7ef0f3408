"""Dropout with the keyed masks of `mgpu.layers.noise`."""

import tensorflow as tf

from mgpu.layers.noise import at_site, uniform


def keep_mask(noise: tf.Tensor, site: str, width: int, rate: float) -> tf.Tensor:
    """[rows, width]: which features each example keeps at `site`. `noise` is the batch's NOISE field."""
    return uniform(at_site(noise, site), width) >= rate


def drop(x: tf.Tensor, keep: tf.Tensor | None, rate: float) -> tf.Tensor:
    """Applies a mask, which broadcasts against `x`."""
    if keep is None:
        return x
    # 1 / (1 - rate) is not exact in 16 bits, and its error would bias every activation.
    exact = tf.float64 if x.dtype == tf.float64 else tf.float32
    return tf.cast(tf.cast(x, exact) * (tf.cast(keep, exact) / (1 - rate)), x.dtype)
