"""Masks that reach the loss and the metrics, on a plain output and on a large one."""

import keras
import numpy as np
from keras import layers

words = np.random.randint(1, 40, size=(21, 5)) * (np.arange(5) < np.random.randint(6, size=(21, 1)))
results = {}
for classes, optimizer in ((7, keras.optimizers.Ftrl(0.5)), (1000, keras.optimizers.Adadelta(5.0))):
    model = keras.Sequential(
        [
            layers.Embedding(1000, 6, mask_zero=True),
            layers.Dense(5, "tanh"),
            layers.Dense(classes),
            layers.Activation("softmax"),
        ],
        name=f"masked{classes}",
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(words, words % 3, batch_size=10, epochs=3, verbose=0).history
    results |= {f"{classes} {key}": values for key, values in history.items()}
