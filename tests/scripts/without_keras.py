"""A network of bare variables, which its step creates when it is first traced, and moves by hand."""

import numpy as np
import tensorflow as tf

weights, velocities = [], []


def loss_of(x, y):
    for shape in [] if weights else [(4, 5), (5, 1)]:
        weights.append(tf.Variable(tf.random.stateless_normal(shape, (1, 2))))
        velocities.append(tf.Variable(tf.ones(shape)))
    return tf.reduce_mean((tf.tanh(x @ weights[0]) @ weights[1] - y) ** 2)


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(x, y)
    for weight, velocity, gradient in zip(weights, velocities, tape.gradient(loss, weights), strict=True):
        weight.assign_sub(0.05 * velocity.assign(0.5 * velocity + gradient))
    return loss


@tf.function
def saliency(x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = loss_of(x, y)
    return tape.gradient(loss, x)


x, y = np.random.rand(21, 4).astype("float32"), np.random.rand(21, 1).astype("float32")
results = {"loss": [step(x[start : start + 8], y[start : start + 8]) for start in (0, 8, 16) * 2]}
results["saliency"] = saliency(x, y)
results["weights"] = np.concatenate([weight.numpy().ravel() for weight in weights])
