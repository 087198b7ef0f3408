"""Models and losses that mix the rows of a batch, most of them unseen at the first weights or rows."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

x, y = np.random.randint(50, size=(16, 3)), np.float32(np.arange(16) % 8 == 5)[:, None]
results = {}


class Centre(keras.Layer):
    def __init__(self, in_training=True):
        super().__init__()
        self.in_training = in_training

    def call(self, x, training=False):
        return x - ops.mean(x, axis=0) if training == self.in_training else x


class Penalty(keras.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, x):
        self.add_loss(self.reduce(x * x))
        return x


class ClipGradient(keras.Layer):
    def call(self, x):
        return tf.custom_gradient(lambda x: (tf.identity(x), lambda d: tf.clip_by_norm(d, 0.01)))(x)


class Keeper(keras.Sequential):
    def call(self, x):
        self.size = ops.mean(y := super().call(x))
        return y

    def compute_loss(self, *arguments, **options):
        return self.size


def rare_labels(y, p):
    weight = 1 + 30 * y[:, 0]
    return keras.losses.mean_squared_error(y, p) * weight / ops.mean(weight)


def zeros(units):
    return layers.Dense(units, kernel_initializer="zeros")


def fit(name, *stack, loss="mse", kind=keras.Sequential):
    table = layers.Embedding(1000, 4, embeddings_initializer=keras.initializers.RandomNormal(0, 1))
    model = kind([keras.Input((3,), 8, "int32"), table, *stack], name=name)
    model.compile(keras.optimizers.SGD(0.1), loss)
    history = model.fit(x, y, batch_size=8, epochs=2, shuffle=False, validation_data=(x, y), verbose=0)
    results[name] = [*history.history.values()]


fit("zero_head", layers.Flatten(), Centre(), zeros(1))
fit("centred_later", layers.Flatten(), Centre(in_training=False), zeros(1))
fit("rare_labels", layers.Flatten(), layers.Dense(1), loss=rare_labels)
fit("silent_sum", layers.Flatten(), zeros(1), Penalty(ops.sum))
fit("spread", layers.Flatten(), layers.Dense(1), Penalty(ops.std))
fit("clipped_gradient", layers.Flatten(), ClipGradient(), layers.Dense(1))
fit("keeper", layers.Flatten(), layers.Dense(1), kind=Keeper)
fit("stateful", layers.SimpleRNN(1, stateful=True))
