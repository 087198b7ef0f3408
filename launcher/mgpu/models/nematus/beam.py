"""Beam search over a batch of sentences, as one TensorFlow loop."""

from typing import Any

import tensorflow as tf

from mgpu.data.text import END
from mgpu.inference.trained import LOGITS, Trained
from mgpu.model import PADDING

_NEVER = -1e30


def _goes_on(time: tf.Tensor, ids: tf.Tensor, totals: tf.Tensor, ended: tf.Tensor, *_: Any) -> tf.Tensor:
    return ~tf.reduce_all(ended)


def search(trained: Trained, source: tf.Tensor, width: tf.Tensor) -> dict[str, tf.Tensor]:
    """For [time, rows] source ids: the [time, rows] ids with the highest log-probability per token, and that.

    An ended hypothesis keeps its place in the beam. None grows past three times its source and ten more.
    """
    real = source != PADDING
    encoded, rows = trained.values({"source": source, "source_mask": real}), tf.shape(source)[1]
    limits = 3 * tf.reduce_sum(tf.cast(real, tf.int32), 0)[:, None] + 10
    context = {name: tf.repeat(encoded[name], width, 0) for name in ("keys", "values")}
    context["source_mask"] = tf.repeat(real, width, 1)

    def extend(time: tf.Tensor, ids: tf.Tensor, totals: tf.Tensor, ended: tf.Tensor, state: tf.Tensor) -> Any:
        values = trained.values(context | {"previous": tf.reshape(ids[:, :, -1], [1, -1]), "start": state})
        scores = tf.nn.log_softmax(values[LOGITS][0])
        # Only a hypothesis's `width` best words can survive, so the rest of the search is small.
        count = tf.minimum(width, scores.shape[-1])
        best, words = (tf.reshape(x, [rows, width, count]) for x in tf.math.top_k(scores, count))
        ending = tf.where(ended, 0.0, tf.reshape(scores[:, END], [rows, width]))[..., None]
        closed = (ended | (time + 1 >= limits))[..., None]
        best = tf.where(closed, tf.where(tf.range(count) == 0, ending, _NEVER), best)
        totals, chosen = tf.math.top_k(tf.reshape(totals[..., None] + best, [rows, -1]), width)
        words = tf.gather(tf.reshape(tf.where(closed, END, words), [rows, -1]), chosen, batch_dims=1)
        parents = chosen // count
        ids = tf.concat([tf.gather(ids, parents, batch_dims=1), words[..., None]], 2)
        state = tf.gather(values["states"][0], tf.reshape(parents + width * tf.range(rows)[:, None], [-1]))
        return time + 1, ids, totals, (words == END) | (totals <= _NEVER), state

    start = (
        tf.constant(0),
        tf.fill([rows, width, 1], PADDING),
        tf.tile(tf.where(tf.range(width) == 0, 0.0, _NEVER)[None], [rows, 1]),
        tf.zeros([rows, width], tf.bool),
        tf.repeat(encoded["start"], width, 0),
    )
    shapes = [*(tf.TensorShape([None] * x.shape.rank) for x in start[:-1]), start[-1].shape]
    _, ids, totals, _, _ = tf.while_loop(_goes_on, extend, start, tuple(shapes), parallel_iterations=1)
    ids = ids[:, :, 1:]
    per_token = totals / (1 + tf.reduce_sum(tf.cast(ids != END, tf.float32), 2))
    best = tf.gather(ids, tf.argmax(per_token, 1), batch_dims=1)
    return {"target": tf.transpose(best), "score": tf.reduce_max(per_token, 1)}
