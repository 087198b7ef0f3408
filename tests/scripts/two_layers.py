"""Only one small layer comes before a sharded loss, and its last batch leaves some parts empty."""

import keras
import numpy as np
from keras import layers

model = keras.Sequential([keras.Input((3,)), layers.Dense(4), layers.Dense(1200)], name="two_layers")
model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
results = model.fit(np.random.rand(10, 3), np.arange(10), batch_size=8, epochs=2, verbose=0).history
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
