"""A decoder with two outputs, of which one has a loss, and a callback that writes text between epochs."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

WORDS, LENGTH, WIDTH = 1200, 6, 8


def causal_mask(rows, queries, keys):
    visible = tf.range(queries)[:, None] >= tf.range(keys) - keys + queries
    copies = tf.concat([tf.expand_dims(rows, -1), tf.constant([1, 1])], 0)
    return tf.tile(tf.reshape(visible, [1, queries, keys]), copies)


class Decoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places = layers.Embedding(WORDS, WIDTH), layers.Embedding(LENGTH, WIDTH)
        self.attention = layers.MultiHeadAttention(2, WIDTH)
        self.dense = keras.Sequential([layers.Dense(16, "gelu"), layers.Dense(WIDTH)])
        self.norms = [layers.LayerNormalization(epsilon=1e-6) for _ in range(2)]

    def call(self, ids):
        x = self.words(ids) + self.places(ops.arange(ops.shape(ids)[-1]))
        shape = tf.shape(x)
        x = self.norms[0](x + self.attention(x, x, attention_mask=causal_mask(shape[0], shape[1], shape[1])))
        return self.norms[1](x + self.dense(x))


class Writer(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.scores = []

    def on_epoch_end(self, epoch, logs=None):
        text = [5, 9]
        while len(text) < 5:
            logits, _ = self.model.predict(np.array([text + [0] * (LENGTH - len(text))]), verbose=0)
            scores, words = ops.top_k(logits[0, len(text) - 1], k=3)
            self.scores.append(scores)
            text.append(int(words[0]))


ids = keras.Input((LENGTH,), dtype="int32")
hidden = Decoder()(ids)
model = keras.Model(ids, [layers.Dense(WORDS)(hidden), hidden], name="small_gpt")
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), [loss, None])
data = tf.data.Dataset.from_tensor_slices(np.random.randint(1, 50, (21, LENGTH + 1))).batch(8)
data = data.map(lambda text: (text[:, :-1], text[:, 1:])).prefetch(tf.data.AUTOTUNE)
writer = Writer()
results = model.fit(data, epochs=2, callbacks=[writer], verbose=0).history
results["scores"] = writer.scores
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
