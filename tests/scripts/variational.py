"""Losses that a layer adds, as a mean and as a sum, and a metric that it keeps."""

import keras
import numpy as np
from keras import layers, ops


class Bottleneck(layers.Layer):
    def __init__(self):
        super().__init__()
        self.divergence = keras.metrics.Mean("divergence")

    def call(self, mean, log_variance):
        each = ops.sum(ops.exp(log_variance) + mean**2 - log_variance - 1, axis=1) / 2
        self.add_loss(ops.mean(each))
        self.add_loss(0.01 * ops.sum(ops.abs(mean)))
        self.divergence.update_state(each)
        return mean


x = np.random.rand(23, 6).astype("float32")
inputs = keras.Input((6,))
model = keras.Model(
    inputs,
    layers.Dense(6)(Bottleneck()(layers.Dense(2)(inputs), layers.Dense(2)(inputs))),
    name="variational",
)
model.compile(keras.optimizers.Adam(0.02, gradient_accumulation_steps=2), "mse")
results = model.fit(x, x, batch_size=7, epochs=3, validation_data=(x, x), verbose=0).history
