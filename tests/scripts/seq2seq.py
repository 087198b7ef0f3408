import keras
import numpy as np
from keras import layers


class Pairs(keras.utils.PyDataset):
    def __init__(self, count):
        super().__init__()
        self.batches = []
        for index in range(count):
            source, target = (np.random.randint(1, 30, size=(10, n + index)) for n in (4, 6))
            for row in range(10):
                source[row, np.random.randint(1, 9) :] = target[row, np.random.randint(2, 9) :] = 0
            self.batches.append(((source, target[:, :-1]), target[:, 1:], np.random.rand(10, 5 + index)))

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


source, previous = keras.Input((None,)), keras.Input((None,))
embedding = layers.Embedding(1000, 8, mask_zero=True)
_, *state = layers.LSTM(10, return_state=True)(embedding(source))
x = layers.LSTM(10, return_sequences=True)(embedding(previous), initial_state=state)
model = keras.Model([source, previous], layers.Dense(1000)(x), name="seq2seq")
optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.02, 10), weight_decay=0.1)
optimizer.exclude_from_weight_decay(var_names=["bias"])
model.compile(
    optimizer,
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    weighted_metrics=["sparse_categorical_accuracy"],
)
results = model.fit(Pairs(3), epochs=3, validation_data=Pairs(2), shuffle=False, verbose=0).history
