"""Variables that the script reads or writes between two steps, in ways that Keras does not see."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

x, y = np.random.randint(50, size=(24, 3)), np.random.randint(3, size=24)
results = {}


def build(name, optimizer=None, loss="sparse_categorical_crossentropy"):
    stack = [layers.Embedding(1000, 4), layers.Flatten(), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack], name=name)
    model.compile(optimizer or keras.optimizers.Adam(0.05), loss)
    return model


def fit(model, after_batch):
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: after_batch())
    history = model.fit(x, y, batch_size=8, epochs=2, callbacks=[callback], verbose=0).history
    results[model.name] = [*history["loss"], *model.get_weights()[1].ravel()]


clipped = build("clipped")
fit(clipped, tf.function(lambda: [v.assign(tf.clip_by_value(v, -0.1, 0.1)) for v in clipped.weights]))

followed, average = build("followed"), tf.Variable(tf.zeros([12, 3]))
fit(followed, tf.function(lambda: average.assign(0.5 * average + 0.5 * followed.weights[1])))
results["average"] = average.numpy()

on_batch = build("on_batch")
fit(on_batch, lambda: on_batch.train_on_batch(x[:4], 2 - y[:4]))
for _ in range(2):
    on_batch.train_on_batch(x[:4], 2 - y[:4])
    fit(on_batch, lambda: None)

raw_variable = build("raw_variable")
kernel = raw_variable.weights[1].value
fit(raw_variable, lambda: kernel.assign(tf.multiply(kernel, 0.8)))

weights = keras.Variable([1.0, 1.0, 1.0], trainable=False)


def weighted(y, p):
    return keras.ops.take(weights, tf.cast(y, "int32")) * keras.losses.sparse_categorical_crossentropy(y, p)


fit(build("class_weights", loss=weighted), lambda: weights.assign(weights * np.float32([1.2, 0.8, 0.5])))

beta = tf.Variable(0.9)
fit(build("momentum", keras.optimizers.Adam(0.05, beta_1=beta)), lambda: beta.assign(beta * 0.6))
