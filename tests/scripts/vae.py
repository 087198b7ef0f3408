"""A convolutional variational autoencoder that draws its codes, with its own training step."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seed = keras.random.SeedGenerator(11)

    def call(self, moments):
        mean, log_variance = moments
        noise = keras.random.normal((ops.shape(mean)[0], ops.shape(mean)[1]), seed=self.seed)
        return mean + ops.exp(log_variance / 2) * noise


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__(name="vae")
        image = keras.Input((8, 8, 1))
        x = layers.Flatten()(layers.Conv2D(4, 3, strides=2, padding="same", activation="relu")(image))
        moments = [layers.Dense(2)(x), layers.Dense(2)(x)]
        self.encoder = keras.Model(image, [*moments, Sampling()(moments)])
        self.decoder = keras.Sequential(
            [
                keras.Input((2,)),
                layers.Dense(48, "relu"),
                layers.Reshape((4, 4, 3)),
                layers.Conv2DTranspose(1, 3, strides=2, padding="same", activation="sigmoid"),
            ]
        )
        self.trackers = [keras.metrics.Mean(name) for name in ("loss", "mismatch", "divergence")]

    @property
    def metrics(self):
        return self.trackers

    def train_step(self, images):
        with tf.GradientTape() as tape:
            mean, log_variance, code = self.encoder(images)
            errors = keras.losses.binary_crossentropy(images, self.decoder(code))
            mismatch = ops.mean(ops.sum(errors, axis=(1, 2)))
            divergence = ops.mean(ops.sum(ops.square(mean) + ops.exp(log_variance) - log_variance - 1, 1)) / 2
            loss = mismatch + divergence
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        for tracker, value in zip(self.trackers, (loss, mismatch, divergence), strict=True):
            tracker.update_state(value)
        return {tracker.name: tracker.result() for tracker in self.trackers}


images = np.random.rand(21, 8, 8, 1).astype("float32")
model = Autoencoder()
model.compile(keras.optimizers.SGD(0.02, momentum=0.5))
results = model.fit(images, batch_size=8, epochs=2, verbose=0).history
results["codes"] = model.encoder.predict(images, batch_size=8, verbose=0)
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
