"""A loss over all pairs in the batch, in a model whose own call compares them too."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


def contrastive(labels, vectors):
    same = ops.cast(labels[:, None] == labels[None, :], "float32")
    return -ops.sum(same * ops.log_softmax(vectors @ ops.transpose(vectors)), 1) / ops.sum(same, 1)


class Matcher(keras.Model):
    def __init__(self, encoder):
        super().__init__(name="matcher")
        self.encoder = encoder

    def call(self, pair):
        return self.encoder(pair[0]) @ ops.transpose(self.encoder(pair[1]))


names = tf.constant(np.random.choice(list("abcdefg"), size=(24, 4)))
lookup = layers.StringLookup(vocabulary=list("abcdef"))
encoder = keras.Sequential(
    [keras.Input((4,), dtype="string"), lookup, layers.Embedding(7, 4), layers.LSTM(5)], name="pairs"
)
encoder.compile("adam", contrastive)
results = encoder.fit(names, np.arange(24) % 4, batch_size=12, epochs=2, verbose=0).history

matcher = Matcher(encoder)
matcher.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
history = matcher.fit(
    (names, names[:, ::-1]), np.arange(24) % 8, batch_size=8, epochs=2, shuffle=False, verbose=0
)
results["matched"] = history.history["loss"]
