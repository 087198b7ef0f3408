"""A Transformer over patches of images, with augmentation, a class token, dropout and stochastic depth."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


class Patches(layers.Layer):
    def call(self, images):
        rows, height, width, channels = ops.shape(images)
        patches = ops.image.extract_patches(images, size=4)
        return ops.reshape(patches, (rows, (height // 4) * (width // 4), 16 * channels))


class Tokens(layers.Layer):
    def __init__(self):
        super().__init__()
        self.projection, self.places = layers.Dense(8), layers.Embedding(5, 8)
        self.first = self.add_weight((1, 1, 8), "random_normal")

    def call(self, patches):
        first = tf.broadcast_to(self.first, [tf.shape(patches)[0], 1, 8])
        return tf.concat([first, self.projection(patches)], 1) + self.places(ops.arange(5)[None])


class DropPath(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seed = keras.random.SeedGenerator(3)

    def call(self, x, training=False):
        if not training:
            return x
        return x / 0.8 * ops.floor(0.8 + keras.random.uniform((ops.shape(x)[0], 1, 1), seed=self.seed))


images, labels = np.random.rand(21, 10, 10, 3).astype("float32"), np.random.randint(6, size=(21, 1))
augmentation = keras.Sequential(
    [
        layers.Normalization(),
        layers.Resizing(8, 8),
        layers.RandomFlip("horizontal"),
        layers.RandomRotation(0.05),
        layers.RandomZoom(0.2, 0.2),
        layers.RandomTranslation(0.1, 0.1),
        layers.RandomContrast(0.1, value_range=(-4, 4)),
    ]
)
augmentation.layers[0].adapt(images)
inputs = keras.Input((10, 10, 3))
x = Tokens()(Patches()(augmentation(inputs)))
normal = layers.LayerNormalization()(x)
x = layers.Add()([x, DropPath()(layers.MultiHeadAttention(2, 4, dropout=0.1)(normal, normal))])
x = layers.Add()([x, layers.Dropout(0.1)(layers.Dense(8, "gelu")(layers.LayerNormalization()(x)))])
model = keras.Model(inputs, layers.Dense(6)(layers.Dropout(0.3)(x[:, 0])), name="vision_transformer")
model.compile(
    keras.optimizers.AdamW(0.01, weight_decay=0.01, epsilon=1e-2),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(3)],
)
results = model.fit(images, labels, batch_size=8, epochs=2, validation_split=0.1, verbose=0).history
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
