"""A causal Transformer of GPT-2's width and vocabulary, in stock Keras. Argument: a precision.

Prints tokens/s.
"""

import statistics
import sys
import time

import keras
import numpy as np
from keras import layers

WORDS, WIDTH, DEPTH, HEADS, LENGTH, BATCH, STEPS = 50_257, 768, 6, 12, 128, 16, 7


class Decoder(keras.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]
        self.attention = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)
        self.up, self.down = layers.Dense(4 * WIDTH, "gelu"), layers.Dense(WIDTH)

    def call(self, x):
        x += self.attention(normed := self.norms[0](x), normed, use_causal_mask=True)
        return x + self.down(self.up(self.norms[1](x)))


class Transformer(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = layers.ReversibleEmbedding(WORDS, WIDTH), self.add_weight((LENGTH, WIDTH))
        self.stack = [*(Decoder() for _ in range(DEPTH)), layers.LayerNormalization()]

    def call(self, ids):
        x = self.words(ids) + self.places
        for layer in self.stack:
            x = layer(x)
        return self.words(x, reverse=True)


class Clock(keras.callbacks.Callback):
    def on_train_begin(self, logs=None) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, batch, logs=None) -> None:
        self.ends.append(time.perf_counter())


keras.config.set_dtype_policy("mixed_bfloat16" if sys.argv[1] == "bfloat16" else "float32")
model, clock = Transformer(), Clock()
model.compile(keras.optimizers.AdamW(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
ids = np.random.randint(WORDS, size=(STEPS * BATCH, LENGTH + 1), dtype=np.int32)
model.fit(ids[:, :-1], ids[:, 1:], batch_size=BATCH, verbose=0, callbacks=[clock])
print(BATCH * LENGTH / statistics.median(np.diff(clock.ends)[1:]), "tokens/s")
