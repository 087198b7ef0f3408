import keras
import numpy as np
from keras import layers, ops


class Positions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(8, 16)
        self.gain = self.add_weight((), "ones")

    def call(self, x):
        return self.gain * x + self.table(ops.arange(ops.shape(x)[1]))


def perplexity(y_true, y_pred):
    return ops.exp(
        ops.mean(keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True), -1) / 10
    )


ids = np.random.randint(1, 40, size=(30, 9))
targets = np.where(np.random.rand(30, 8) < 0.3, -1, ids[:, 1:])
tokens = keras.Input((8,), dtype="int32")
x = Positions()(layers.Embedding(1024, 16)(tokens))
for _ in range(2):
    x = layers.LayerNormalization()(
        x + layers.MultiHeadAttention(2, 8, use_bias=False)(x, x, use_causal_mask=True)
    )
    x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(32, "gelu")(x)))
model = keras.Model(tokens, layers.Dense(1024, use_bias=False)(x), name="transformer")
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
model.compile(keras.optimizers.Nadam(0.003), loss)
results = model.fit(ids[:, :-1], targets, batch_size=12, epochs=2, verbose=0).history

model.compile(keras.optimizers.Adagrad(0.1), loss, metrics=[perplexity])
history = model.fit(ids[:, :-1], ids[:, 1:], batch_size=12, epochs=2, verbose=0).history
results |= {f"second {key}": values for key, values in history.items()}
