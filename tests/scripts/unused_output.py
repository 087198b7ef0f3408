"""A head without a loss gets no gradient, so Keras does not decay its weights. For each way and step."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


class OwnStep(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                tf.square(self(data[0])["used"][:, 0] - tf.cast(data[1]["used"], "float32"))
            )
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


data, results = (np.random.randint(50, size=(8, 3)), {"used": np.random.rand(8)}), {}
for rows, kind in ((1000, keras.Model), (50, keras.Model), (60, OwnStep)):
    ids = keras.Input((3,), dtype="int32")
    x = layers.Flatten()(layers.Embedding(rows, 4)(ids))
    outputs = {"used": layers.Dense(1)(x), "unused": layers.Dense(2)(x)}
    model = kind(ids, outputs, name=f"unused_output{rows}")
    model.compile(keras.optimizers.AdamW(0.1, weight_decay=0.5), {"used": "mse"})
    model.fit(*data, epochs=2, verbose=0)
    results[str(rows)] = np.concatenate([w.ravel() for w in model.get_weights()])
