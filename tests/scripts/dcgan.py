"""A convolutional GAN with batch normalization, whose critic sees false and real images as one batch."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


class Gan(keras.Model):
    def __init__(self):
        super().__init__(name="dcgan")
        self.generator = keras.Sequential(
            [
                keras.Input((4,)),
                layers.Dense(48, use_bias=False),
                layers.BatchNormalization(),
                layers.Reshape((4, 4, 3)),
                layers.LeakyReLU(0.2),
                layers.Conv2DTranspose(1, 4, 2, "same", activation="sigmoid"),
            ]
        )
        self.critic = keras.Sequential(
            [
                keras.Input((8, 8, 1)),
                layers.Conv2D(4, 4, 2, "same", use_bias=False),
                layers.BatchNormalization(),
                layers.LeakyReLU(0.2),
                layers.Flatten(),
                layers.Dropout(0.2),
                layers.Dense(1),
            ]
        )
        self.seed = keras.random.SeedGenerator(5)
        self.critic_loss, self.generator_loss = keras.metrics.Mean("critic"), keras.metrics.Mean("generator")

    def compile(self, for_critic, for_generator):
        super().compile()
        self.for_critic, self.for_generator = for_critic, for_generator
        self.entropy = keras.losses.BinaryCrossentropy(from_logits=True)

    def imagine(self, rows):
        return self.generator(keras.random.normal((rows, 4), seed=self.seed), training=True)

    def train_step(self, real):
        rows = ops.shape(real)[0]
        both = ops.concatenate([self.imagine(rows), real], axis=0)
        labels = ops.concatenate([ops.ones((rows, 1)), ops.zeros((rows, 1))], axis=0)
        labels += 0.05 * keras.random.uniform(tf.shape(labels), seed=self.seed)
        with tf.GradientTape() as tape:
            loss = self.entropy(labels, self.critic(both, training=True))
        weights = self.critic.trainable_weights
        self.for_critic.apply(tape.gradient(loss, weights), weights)
        self.critic_loss.update_state(loss)

        with tf.GradientTape() as tape:
            loss = self.entropy(ops.zeros((rows, 1)), self.critic(self.imagine(rows), training=True))
        weights = self.generator.trainable_weights
        self.for_generator.apply(tape.gradient(loss, weights), weights)
        self.generator_loss.update_state(loss)
        return {"critic": self.critic_loss.result(), "generator": self.generator_loss.result()}


def sample(epoch, logs):
    samples.append(model.generator(keras.random.normal((2, 4), seed=model.seed)).numpy())


model, samples = Gan(), []
model.compile(*(keras.optimizers.Adam(0.01, beta_1=0.5, epsilon=1e-2) for _ in range(2)))
data = tf.data.Dataset.from_tensor_slices(np.random.rand(21, 8, 8, 1).astype("float32")).batch(8)
callback = keras.callbacks.LambdaCallback(on_epoch_end=sample)
results = model.fit(data, epochs=2, callbacks=[callback], verbose=0).history
results["samples"] = samples
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
