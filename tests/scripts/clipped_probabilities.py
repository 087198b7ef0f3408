"""Behind TimeDistributed, Keras takes the logarithm of probabilities that it has clipped to 1e-7."""

import keras
import numpy as np
from keras import layers

large = keras.initializers.RandomNormal(0, 3)
classes = layers.TimeDistributed(layers.Dense(1000, "softmax", kernel_initializer=large))
stack = [keras.Input((3,), dtype="int32"), layers.Embedding(1000, 4, large), classes]
model = keras.Sequential(stack, name="clipped_probabilities")
model.compile("sgd", "sparse_categorical_crossentropy")
ids = np.random.randint(1000, size=(8, 3))
results = model.fit(ids, ids, epochs=2, verbose=0).history
