"""Layer normalisation of several tensors at once, with a gradient of few kernels."""

import math
from typing import Any

import tensorflow as tf

from mgpu.compat.tensorflow import optimization_barrier
from mgpu.layers.loops import Tensors

_EPSILON = 1e-5


def normalised(x: tf.Tensor, gain: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Normalises over the last axis."""
    x -= tf.reduce_mean(x, -1, keepdims=True)
    return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + _EPSILON) * gain + offset


def all_normalised(products: Tensors, biases: Tensors, gains: Tensors, offsets: Tensors) -> Tensors:
    """`normalised` of each [rows, width] product plus its bias.

    Autodiff takes seven reductions for each of them, and on a GPU each reduction is a kernel. This gradient
    takes three for all of them together.
    """

    @tf.custom_gradient
    def run(*_: tf.Tensor) -> Any:
        xs = [product + bias for product, bias in zip(products, biases, strict=True)]
        units, scales = _standardised(xs)

        def gradient(*d_outputs: tf.Tensor) -> Tensors:
            d_units = [d * gain for d, gain in zip(d_outputs, gains, strict=True)]
            means, slopes = _row_means(d_units, [d * unit for d, unit in zip(d_units, units, strict=True)])
            d_xs = [
                scale * (d - mean - unit * slope)
                for d, unit, scale, mean, slope in zip(d_units, units, scales, means, slopes, strict=True)
            ]
            d_gains = [d * unit for d, unit in zip(d_outputs, units, strict=True)]
            return [*d_xs, *_column_sums([*d_xs, *d_gains, *d_outputs])]

        outputs = [unit * gain + offset for unit, gain, offset in zip(units, gains, offsets, strict=True)]
        return outputs, gradient

    return list(run(*products, *biases, *gains, *offsets))


def _standardised(xs: Tensors) -> tuple[Tensors, Tensors]:
    """Each tensor with mean 0 and variance 1 in every row, and what its rows were multiplied by."""
    # Both moments come from one pass. Measuring from the row's first element keeps them from cancelling.
    shifted = [x - x[:, :1] for x in xs]
    means, squares = _row_means(shifted, [x * x for x in shifted])
    scales = [
        tf.math.rsqrt(tf.nn.relu(square - mean * mean) + _EPSILON)
        for mean, square in zip(means, squares, strict=True)
    ]
    return [(x - mean) * scale for x, mean, scale in zip(shifted, means, scales, strict=True)], scales


def _row_means(first: Tensors, second: Tensors) -> tuple[Tensors, Tensors]:
    """The [rows, 1] means of two lists of tensors, from one reduction over blocks of equal width."""
    xs = [*first, *second]
    block = math.gcd(*(x.shape[1] for x in xs))
    counts = [x.shape[1] // block for x in xs]
    sums = tf.reduce_sum(tf.reshape(tf.concat(xs, 1), [-1, sum(counts), block]), 2)
    blocks = iter(tf.split(sums, sum(counts), 1))
    means = [tf.add_n([next(blocks) for _ in range(count)]) / (count * block) for count in counts]
    return means[: len(first)], means[len(first) :]


def _column_sums(xs: Tensors) -> Tensors:
    # Over few rows, XLA would fuse the sums of all layers into one kernel, and compile it for minutes.
    (sums,) = optimization_barrier(tf.reduce_sum(tf.concat(xs, 1), 0))
    return tf.split(sums, [x.shape[1] for x in xs])
