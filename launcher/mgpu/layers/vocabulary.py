"""Vocabulary tables, and a softmax loss that works on a tile of words at a time.

The loss is two functions of a tile. `score` gives its logits and a few statistics for each token, which
are all that the tiles need of each other. `differentiate` then turns the logits into gradients. The engine
runs them over a chunk of tokens and the rows that a rank holds, so all the logits never exist at once.
"""

import keras
import tensorflow as tf

from mgpu.layers.tracing import kernel, times_transposed, wide


class Table(keras.Layer):
    """One vector for each word. With a plain normal or uniform `start`, no rank makes all rows."""

    def __init__(self, name: str, size: int, width: int, start: keras.Initializer) -> None:
        super().__init__(name=name)
        self.size, self.width = size, width
        self.rows = self.add_weight((size, width), start, name="rows")


class CrossEntropy:
    """The loss's arithmetic on a tile."""

    smoothing = 0.0
    _shares = (1.0, 0.0)
    """Of the wanted probability: for the target, and for every word."""

    def score(
        self, hidden: tf.Tensor, rows: tf.Tensor, bias: tf.Tensor, targets: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """A tile's logits without bias, and [2, tokens] statistics. `targets` count from its first row."""
        logits = times_transposed(hidden, rows)
        shares = tf.constant(self._shares, bias.dtype)
        return logits, kernel(_statistics)(logits, bias, targets, shares, bool(self.smoothing))

    @staticmethod
    def merge(statistics: tf.Tensor) -> tf.Tensor:
        """The statistics of several tiles together, from [tiles, 2, tokens].

        Over the whole vocabulary, the first is each token's log-normaliser, and less the second its loss.
        """
        return tf.stack([tf.reduce_logsumexp(statistics[:, 0], 0), tf.reduce_sum(statistics[:, 1], 0)])

    def differentiate(
        self,
        logits: tf.Tensor,
        hidden: tf.Tensor,
        rows: tf.Tensor,
        bias: tf.Tensor,
        targets: tf.Tensor,
        normaliser: tf.Tensor,
        weights: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The tile's part of the weighted loss's gradient, for `hidden`, `rows` and `bias`."""
        shares = tf.constant(self._shares, bias.dtype)
        d_logits, d_bias = kernel(_errors)(logits, bias, targets, normaliser, weights, shares)
        return tf.matmul(d_logits, rows), tf.matmul(d_logits, hidden, transpose_a=True), d_bias


class Softmax(CrossEntropy, keras.Layer):
    """Cross-entropy over `hidden @ table.T + bias`. `smoothing` is spread evenly over all words."""

    def __init__(self, name: str, table: Table, smoothing: float = 0.0) -> None:
        super().__init__(name=name)
        self.table, self.smoothing = table, smoothing
        self.bias = self.add_weight((table.size,), "zeros", name="bias", autocast=False)
        self._shares = (1 - smoothing, smoothing / table.size)


def _statistics(
    logits: tf.Tensor, bias: tf.Tensor, targets: tf.Tensor, shares: tf.Tensor, smooth: bool
) -> tf.Tensor:
    inside = tf.clip_by_value(targets, 0, logits.shape[1] - 1)
    picked = wide(tf.gather(logits, inside, batch_dims=1)) + tf.gather(bias, inside)
    expected = shares[0] * tf.where(inside == targets, picked, tf.zeros_like(picked))
    logits = wide(logits) + bias
    if smooth:
        expected += shares[1] * tf.reduce_sum(logits, 1)
    top = tf.reduce_max(logits, 1)
    return tf.stack([top + tf.math.log(tf.reduce_sum(tf.exp(logits - top[:, None]), 1)), expected])


def _errors(
    logits: tf.Tensor,
    bias: tf.Tensor,
    targets: tf.Tensor,
    normaliser: tf.Tensor,
    weights: tf.Tensor,
    shares: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    wanted = tf.where(tf.range(logits.shape[1]) == targets[:, None], shares[0] + shares[1], shares[1])
    errors = (tf.exp(wide(logits) + bias - normaliser[:, None]) - wanted) * weights[:, None]
    return tf.cast(errors, logits.dtype), tf.reduce_sum(errors, 0)
