"""Small models, each with one thing in its step that few models have."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops, optimizers

X, Y = np.random.rand(21, 6).astype("float32"), np.random.rand(21, 6).astype("float32")
results = {}


def train(name, *middle, kind=keras.Model, first=None, data=None, **settings):
    inputs = keras.Input((6,)) if first is None else first
    x = layers.Dense(6, "tanh")(inputs) if first is None else inputs
    for layer in middle:
        x = layer(x)
    model = kind(inputs, layers.Dense(6, dtype="float32")(x), name=name)
    model.compile(**{"optimizer": optimizers.SGD(0.1), "loss": "mse"} | settings)
    history = model.fit(rows(X).batch(8) if data is None else data, epochs=2, verbose=0).history
    results.update({f"{name} {key}": values for key, values in history.items()})
    results[f"{name} weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])


def rows(x):
    return tf.data.Dataset.from_tensor_slices((x, Y))


def eager_loss(y_true, y_pred):
    errors = tf.py_function(lambda a, b: tf.reduce_mean((a - b) ** 2, -1), [y_true, y_pred], tf.float32)
    return tf.ensure_shape(errors, [None])


def median_error(y_true, y_pred):
    return tf.reshape(tf.numpy_function(lambda x: np.median(np.abs(x)), [y_true - y_pred], tf.float32), [])


class RowPenalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.01 * ops.sum(x**2, axis=1))
        return x


class Mapped(layers.Layer):
    def call(self, x):
        return tf.map_fn(lambda row: row * tf.nn.softmax(row), x)


class KnownRows(layers.Layer):
    def call(self, x):
        return tf.reshape(tf.nn.softmax(tf.reshape(x, (x.shape[0], 2, 3))), (x.shape[0], 6))


class Bag(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((9, 6))

    def call(self, ids):
        return tf.reduce_mean(tf.gather(self.table.value, ids), axis=1)

    def compute_output_shape(self, shape):
        return (shape[0], 6)


class Recomputed(layers.Dense):
    def call(self, x):
        return keras.remat(super().call)(x)


class Transposed(layers.Layer):
    def __init__(self, twin):
        super().__init__()
        self.twin = twin

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.twin.kernel))


class Decorated(keras.Model):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


ids = tf.ragged.constant([np.random.randint(9, size=1 + row % 4).tolist() for row in range(21)])
tied = layers.Dense(4, "tanh")
train("eager_loss", loss=eager_loss)
train("numpy_metric", metrics=[median_error])
train("spectral", layers.SpectralNormalization(layers.Dense(6)))
train("row_penalty", RowPenalty())
train("mapped", Mapped())
train("ragged", Bag(), first=keras.Input((None,), dtype="int32", ragged=True), data=rows(ids).batch(8))
train(
    "sparse",
    layers.Dense(6),
    first=keras.Input((6,), sparse=True),
    data=rows(tf.sparse.from_dense(X * (X > 0.5))).batch(8),
)
train(
    "known_rows",
    KnownRows(),
    first=keras.Input((6,), batch_size=8),
    data=rows(X).batch(8, drop_remainder=True),
)
train("decorated", kind=Decorated)
train("recomputed", Recomputed(6, "tanh"))
if not keras.__version__.startswith("3.10."):  # There, Muon fails on TensorFlow.
    train("muon", layers.Dense(6), optimizer=optimizers.Muon(0.01, epsilon=1e-2))
train("adafactor", optimizer=optimizers.Adafactor(0.05))
train("lamb", optimizer=optimizers.Lamb(0.02, epsilon=1e-2))
train("tied", tied, Transposed(tied))
train(
    "half",
    layers.Dense(6, dtype="mixed_float16"),
    optimizer=optimizers.LossScaleOptimizer(optimizers.SGD(0.1, gradient_accumulation_steps=2)),
)
