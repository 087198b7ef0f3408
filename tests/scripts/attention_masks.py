"""Attention deletes the masks on its inputs, so what a later layer finds depends on the order."""

import keras
import numpy as np
from keras import layers

words = np.random.randint(1, 20, size=(12, 8)) * (np.arange(8) < np.random.randint(2, 5, size=(12, 1)))
results = {}
for name in ("attended", "residual"):
    ids = keras.Input((8,), dtype="int32")
    x = layers.Embedding(
        1000, 4, embeddings_initializer=keras.initializers.RandomNormal(0, 1), mask_zero=True
    )(ids)
    same = layers.Identity()(x)  # The same tensor, which therefore loses its mask too.
    y = layers.MultiHeadAttention(2, 2)(same, same)
    if name == "residual":
        y = layers.Dense(4)(y) + layers.GRU(4, return_sequences=True)(x)
    model = keras.Model(ids, layers.Dense(2)(layers.GlobalAveragePooling1D()(y)), name=name)
    model.compile(keras.optimizers.SGD(0.3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = words, words[:, 0] % 2
    history = model.fit(*data, batch_size=6, epochs=2, validation_data=data, verbose=0).history
    results |= {f"{name} {key}": values for key, values in history.items()}
