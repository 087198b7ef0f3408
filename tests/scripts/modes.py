"""Each layer is told whether it is training as Keras tells it, which differs between versions of Keras."""

import keras
import numpy as np
from keras import layers


class Doubled(keras.Layer):
    def call(self, x, training=False):
        return 2 * x if training else x


ids = keras.Input((3,), dtype="int32")
x = Doubled()(layers.Flatten()(layers.Embedding(1000, 4)(ids)))
x = Doubled()(layers.Dense(16)(x), training=False)
x = Doubled()(layers.Dense(16)(x))
x = Doubled()(layers.Dense(16)(x), training=True)
x = keras.Sequential([layers.Dense(16), Doubled()])(x, training=False)
model = keras.Model(ids, Doubled()(layers.Dense(1)(x)), name="modes")
model.compile(keras.optimizers.SGD(0.01), "mse")
data = np.random.randint(50, size=(8, 3)), np.random.rand(8)
results = model.fit(*data, epochs=2, validation_data=data, verbose=0).history
