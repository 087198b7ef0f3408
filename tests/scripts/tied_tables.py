"""Language models whose output shares its table, in each way that people write that, and a shared layer."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

WORDS, WIDTH = 1100, 8
PROJECTIONS = {
    "transposed": lambda x, table: ops.matmul(x, ops.transpose(table)),
    "flagged": lambda x, table: tf.matmul(x, table, transpose_b=True),
    "einsum": lambda x, table: ops.einsum("btd,vd->btv", x, table),
}


class Tied(keras.Model):
    def __init__(self, name):
        super().__init__(name=name)
        self.words = layers.Embedding(WORDS, WIDTH, "he_normal", mask_zero=name == "einsum")
        self.attention = layers.MultiHeadAttention(2, 4, use_bias=False)
        self.shared = layers.Dense(WIDTH, "tanh")

    def call(self, ids):
        x = self.shared(self.words(ids))
        x = self.shared(x + self.attention(x, x, use_causal_mask=True))
        return PROJECTIONS[self.name](x, ops.convert_to_tensor(self.words.embeddings))


ids, results = np.random.randint(WORDS, size=(14, 6)), {}
ids[:, 3] = ids[:, 1]
x, y = ids[:, :-1], ids[:, 1:]
for name in PROJECTIONS:
    model = Tied(name)
    optimizer = keras.optimizers.SGD(0.5, momentum=0.9, global_clipnorm=0.3)
    model.compile(
        optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
    )
    validation = (x[:5], y[:5]) if name == "transposed" else None
    history = model.fit(x, y, batch_size=8, epochs=2, validation_data=validation, verbose=0).history
    results.update({f"{name} {key}": values for key, values in history.items()})
    results[f"{name} weights"] = np.concatenate([w.ravel() for w in model.get_weights()])
results["predictions"] = model.predict(x[:4], verbose=0)[..., ::50]
