"""A language model whose logits take 200 MB."""

import keras
import numpy as np
from keras import layers

ids = np.random.randint(20_000, size=(160, 33))
model = keras.Sequential(
    [
        layers.Embedding(20_000, 16),
        layers.LSTM(16, return_sequences=True),
        layers.Dropout(0.1),
        layers.Dense(20_000, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(ids[:, :-1], ids[:, 1:], batch_size=80, epochs=2, validation_split=0.5, verbose=2)
assert history.history["loss"][1] < history.history["loss"][0]
print("trained")
