"""A GAN with a gradient penalty, so a gradient of a gradient."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


class Gan(keras.Model):
    def __init__(self):
        super().__init__(name="custom_step")
        self.generator = keras.Sequential([keras.Input((3,)), layers.Dense(8, "tanh"), layers.Dense(5)])
        self.critic = keras.Sequential(
            [keras.Input((5,)), layers.Dense(8, "tanh"), layers.Dense(1, use_bias=False)]
        )
        self.seed = keras.random.SeedGenerator(1)
        self.penalty = tf.Variable(1.0, trainable=False)
        self.trackers = [keras.metrics.Mean("critic"), keras.metrics.Mean("generator")]
        self.optimizers = [keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.02)]

    @property
    def metrics(self):
        return self.trackers

    def train_step(self, real):
        noise = keras.random.normal((tf.shape(real)[0], 3), seed=self.seed)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.generator(noise, training=True)
            with tf.GradientTape() as inner:
                inner.watch(real)
                scores = self.critic(real, training=True)
            slopes = tf.norm(inner.gradient(scores, real), axis=1)
            fooled = tf.reduce_mean(self.critic(fake, training=True))
            losses = [
                fooled - tf.reduce_mean(scores) + self.penalty * tf.reduce_mean((slopes - 1) ** 2),
                -fooled,
            ]
        parts = zip([self.critic, self.generator], losses, self.optimizers, self.trackers, strict=True)
        for part, loss, optimizer, tracker in parts:
            gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, part.trainable_weights), 1.0)
            optimizer.apply(gradients, part.trainable_weights)
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}


def anneal(batch, logs):
    model.penalty.assign_add(0.5)
    for weight in model.critic.weights:
        weight.assign(np.clip(weight.numpy(), -0.5, 0.5))


model = Gan()
model.compile()
callback = keras.callbacks.LambdaCallback(on_train_batch_end=anneal)
results = model.fit(
    np.random.rand(28, 5).astype("float32"), batch_size=8, epochs=2, callbacks=[callback], verbose=0
).history
