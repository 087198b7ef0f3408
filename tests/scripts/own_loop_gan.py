"""A hand-written loop for a conditional GAN, whose two parts have a function each and take turns."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

generator = keras.Sequential(
    [keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(16), layers.Reshape((4, 4, 1))]
)
critic = keras.Sequential(
    [
        keras.Input((4, 4, 4)),
        layers.Conv2D(4, 2, activation="elu"),
        layers.GlobalMaxPooling2D(),
        layers.Dense(1),
    ]
)
for_generator, for_critic = keras.optimizers.SGD(0.1), keras.optimizers.Adam(0.02, epsilon=1e-2)
entropy, seed = keras.losses.BinaryCrossentropy(from_logits=True), keras.random.SeedGenerator(4)
slopes = keras.metrics.Mean()


def imagine(classes):
    return generator(tf.concat([keras.random.normal((tf.shape(classes)[0], 3), seed=seed), classes], 1))


def judge(images, classes):
    planes = tf.reshape(tf.repeat(classes[:, None], 16, axis=1), (-1, 4, 4, 3))
    return critic(tf.concat([images, planes], -1))


@tf.function
def train_critic(real, classes):
    fake = imagine(classes)
    between = real + keras.random.uniform((tf.shape(real)[0], 1, 1, 1), seed=seed) * (fake - real)
    with tf.GradientTape() as tape:
        with tf.GradientTape() as inner:
            inner.watch(between)
            scores = judge(between, classes)
        slope = tf.sqrt(tf.reduce_sum(tf.square(inner.gradient(scores, between)), [1, 2, 3]))
        believed, doubted = judge(real, classes), judge(fake, classes)
        loss = entropy(tf.ones_like(believed), believed) + entropy(tf.zeros_like(doubted), doubted)
        loss += tf.reduce_mean((slope - 1) ** 2)
    for_critic.apply(tape.gradient(loss, critic.trainable_weights), critic.trainable_weights)
    slopes(slope)
    return loss


@tf.function(input_signature=[tf.TensorSpec([None, 3])])
def train_generator(classes):
    with tf.GradientTape() as tape:
        fake = imagine(classes)
        scores = judge(fake, classes)
        loss = entropy(tf.ones_like(scores), scores)
    for_generator.apply(tape.gradient(loss, generator.trainable_weights), generator.trainable_weights)
    return loss, fake


@tf.function
def evaluate(real, classes):
    return tf.reduce_mean(judge(real, classes) - judge(imagine(classes), classes))


images, labels = np.random.rand(21, 4, 4, 1).astype("float32"), tf.one_hot(np.random.randint(3, size=21), 3)
results = {"critic": [], "generator": [], "gap": []}
for _ in range(2):
    for real, classes in tf.data.Dataset.from_tensor_slices((images, labels)).batch(8):
        results["critic"] += [float(train_critic(real, classes)) for _ in range(2)]
        loss, results["fake"] = train_generator(classes)
        results["generator"].append(float(loss))
    results["gap"].append(float(evaluate(images, labels)))
results["slopes"] = slopes.result()
results["weights"] = np.concatenate([x.ravel() for x in generator.get_weights() + critic.get_weights()])
