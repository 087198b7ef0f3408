"""A head without a loss gets no gradient, so Keras does not decay its weights. Once for each way."""

import keras
import numpy as np
from keras import layers

data, results = (np.random.randint(50, size=(8, 3)), {"used": np.random.rand(8)}), {}
for rows in (1000, 50):
    ids = keras.Input((3,), dtype="int32")
    x = layers.Flatten()(layers.Embedding(rows, 4)(ids))
    outputs = {"used": layers.Dense(1)(x), "unused": layers.Dense(2)(x)}
    model = keras.Model(ids, outputs, name=f"unused_output{rows}")
    model.compile(keras.optimizers.AdamW(0.1, weight_decay=0.5), {"used": "mse"})
    model.fit(*data, epochs=2, verbose=0)
    results[str(rows)] = np.concatenate([w.ravel() for w in model.get_weights()])
