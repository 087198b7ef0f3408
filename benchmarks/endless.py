"""The fault campaign's script. It trains until the file `last step` in its folder says where to stop."""

import sys
from pathlib import Path

folder = Path(sys.argv[1])
(folder / "started").mkdir()  # This fails if the script runs twice.

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from keras import layers  # noqa: E402


class Steering(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if batch == 7:  # New ranks must also get a change that Python has made.
            self.model.weights[-1].assign(0.9 * self.model.weights[-1])
        step, last = int(self.model.optimizer.iterations.numpy()), folder / "last step"
        self.model.stop_training = last.exists() and step >= int(last.read_text())


keras.utils.set_random_seed(1)
strategy = tf.distribute.MirroredStrategy() if sys.argv[2] == "strategy" else tf.distribute.get_strategy()
with strategy.scope():
    stack = [layers.Embedding(61, 8), layers.Dropout(0.2), layers.GRU(8), layers.Dense(61)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
ids = np.random.randint(61, size=(200, 5))
model.fit(ids[:, 1:], ids[:, 0], 8, epochs=10**6, validation_split=0.2, callbacks=[Steering()], verbose=0)
np.save(folder / "weights.npy", np.concatenate([weight.ravel() for weight in model.get_weights()]))
