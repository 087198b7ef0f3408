"""A step that reads a moving average of its weights, and moves that after its update."""

import keras
import numpy as np
from keras import layers


class Taught(keras.Model):
    def compile(self, **settings):
        super().compile(**settings)
        self.teacher = keras.Sequential([keras.Input((6,)), layers.Dense(6, "tanh"), layers.Dense(6)])
        self.teacher.trainable = False

    def train_step(self, data):
        logs = super().train_step((data[0], (data[1] + self.teacher(data[0])) / 2))
        for slow, fast in zip(self.teacher.weights, self.trainable_weights, strict=True):
            slow.assign(0.9 * slow + 0.1 * fast)
        return logs


inputs, (x, y) = keras.Input((6,)), np.random.rand(2, 21, 6).astype("float32")
model = Taught(inputs, layers.Dense(6)(layers.Dense(6, "tanh")(inputs)), name="teacher")
model.compile(optimizer=keras.optimizers.SGD(0.1), loss="mse")
results = model.fit(x, y, batch_size=8, epochs=2, verbose=0).history
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
