"""An encoder-decoder Transformer over padded sentences, in batches that vary in length."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

WORDS, WIDTH = 1000, 8


class PlacedWords(layers.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places = layers.Embedding(WORDS, WIDTH), layers.Embedding(12, WIDTH)

    def call(self, ids):
        return self.words(ids) + self.places(ops.arange(0, ops.shape(ids)[-1], 1))

    def compute_mask(self, ids, mask=None):
        return ops.not_equal(ids, 0)


class Block(layers.Layer):
    def __init__(self, causal=False):
        super().__init__()
        self.causal, self.supports_masking = causal, True
        self.attention, self.norm = layers.MultiHeadAttention(2, 4), layers.LayerNormalization()
        self.dense = keras.Sequential([layers.Dense(16, "relu"), layers.Dense(WIDTH)])

    def build(self, shapes):
        self.attention.build(*shapes)
        self.norm.build(shapes[0])
        self.dense.build(shapes[0])

    def call(self, pair, mask=None):
        x, context = pair
        allowed = ops.cast(mask[1][:, None, :], "int32")
        if self.causal:
            rows, length = ops.shape(x)[0], ops.shape(x)[1]
            earlier = ops.cast(ops.arange(length)[:, None] >= ops.arange(length), "int32")
            copies = ops.concatenate([ops.expand_dims(rows, -1), ops.convert_to_tensor([1, 1])], axis=0)
            allowed = ops.minimum(allowed, tf.tile(ops.reshape(earlier, (1, length, length)), copies))
        x = self.norm(x + self.attention(x, context, attention_mask=allowed))
        return x + self.dense(x)

    def compute_mask(self, pair, mask=None):
        return mask[0]

    def compute_output_shape(self, shapes):
        return shapes[0]


def sentences():
    return tf.ragged.constant([np.random.randint(1, WORDS, np.random.randint(3, 10)) for _ in range(20)])


source, target = (keras.Input((None,), dtype="int64", name=name) for name in ("source", "target"))
encoded, x = PlacedWords()(source), PlacedWords()(target)
x = Block()([Block(causal=True)([x, x]), Block()([encoded, encoded])])
model = keras.Model(
    {"source": source, "target": target}, layers.Dense(WORDS, "softmax")(x), name="translation"
)
loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=0)
model.compile(keras.optimizers.RMSprop(0.01, epsilon=1e-2), loss, metrics=["accuracy"])
data = tf.data.Dataset.from_tensor_slices((sentences(), sentences()))
data = data.map(lambda one, other: ({"source": one, "target": other[:-1]}, other[1:])).padded_batch(8)
results = model.fit(data, epochs=2, validation_data=data, verbose=0).history
results["predictions"] = np.log(model.predict(data.take(1), verbose=0)[:, :2, :5])
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
