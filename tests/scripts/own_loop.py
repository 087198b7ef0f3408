"""A hand-written loop, with a function for each step of training and of evaluation."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

model = keras.Sequential(
    [
        keras.Input((6,)),
        layers.Dense(12, "relu", kernel_regularizer="l2", activity_regularizer="l1"),
        layers.Dense(12, "tanh"),
        layers.Dense(4),
    ]
)
optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.2, 10), momentum=0.9)
entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
accuracy, held_out = (
    keras.metrics.SparseCategoricalAccuracy(),
    keras.metrics.SparseCategoricalCrossentropy(from_logits=True),
)


@tf.function
def train_step(x, y, penalty=1.0):
    with tf.GradientTape() as tape:
        logits = model(x, training=True)
        loss = entropy(y, logits) + penalty * sum(model.losses)
    gradients = tape.gradient(loss, model.trainable_weights)
    optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
    accuracy.update_state(y, logits)
    return loss, {"guesses": tf.argmax(logits, -1), "norm": tf.linalg.global_norm(gradients)}


@tf.function
def test_step(x, y):
    held_out.update_state(y, model(x, training=False))


x, y = np.random.rand(32, 6).astype("float32"), np.random.randint(4, size=32)
training = tf.data.Dataset.from_tensor_slices((x[:21], y[:21])).shuffle(21, seed=2).batch(8)
validation = tf.data.Dataset.from_tensor_slices((x[21:], y[21:])).batch(8)
results = {key: [] for key in ("loss", "norm", "guesses", "accuracy", "held out")}
for epoch in range(2):
    for batch in training:
        loss, extras = train_step(*batch, penalty=tf.constant(0.5 + epoch))
        results["loss"].append(float(loss))
        results["norm"].append(float(extras["norm"]))
        results["guesses"].extend(extras["guesses"].numpy())
    for batch in validation:
        test_step(*batch)
    for key, metric in (("accuracy", accuracy), ("held out", held_out)):
        results[key].append(float(metric.result()))
        metric.reset_state()
results["steps"] = optimizer.iterations.numpy()
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
