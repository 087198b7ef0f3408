import keras
import numpy as np
from keras import layers


class Tagger(keras.Model):
    def __init__(self):
        super().__init__(name="subclassed")
        self.embedding = layers.Embedding(50, 6, mask_zero=True)
        self.gru = layers.GRU(7, return_sequences=True)
        self.tags = layers.Dense(5)

    def call(self, words):
        return self.tags(self.gru(self.embedding(words)))


words = np.random.randint(1, 50, size=(26, 6)) * (np.arange(6) >= np.random.randint(5, size=(26, 1)))
model = Tagger()
model.compile("adamax", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
results = model.fit(words, words % 5, batch_size=8, epochs=3, validation_split=0.3, verbose=0).history
