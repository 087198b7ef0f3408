"""A convolutional classifier under a strategy, whose batch and rate grow with the replicas."""

import tempfile

import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = tf.distribute.MirroredStrategy()
replicas = strategy.num_replicas_in_sync
with strategy.scope():
    images = keras.Input((8, 8, 1))
    x = layers.BatchNormalization(momentum=0.5)(layers.Conv2D(4, 3, use_bias=False)(images))
    x = layers.Dropout(0.2)(layers.Flatten()(layers.MaxPooling2D()(layers.ReLU()(x))))
    x = layers.Dense(8, "tanh", kernel_regularizer="l2", kernel_constraint="max_norm")(x)
    model = keras.Model(
        images, {name: layers.Dense(n, name=name)(x) for name, n in (("digit", 3), ("size", 1))}
    )
    model.compile(
        keras.optimizers.AdamW(0.005 * replicas, epsilon=1e-3, clipnorm=0.5),
        {"digit": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "size": "mse"},
        metrics={"digit": ["accuracy"]},
    )

# Sorted rows give the replicas different statistics, and the last batch gives them different sizes.
count = 8 * replicas + 2 * replicas - 1
x = (np.random.rand(count, 8, 8, 1) * np.linspace(0.5, 3, count)[:, None, None, None]).astype("float32")
y = {"digit": np.random.randint(3, size=count), "size": x.mean((1, 2))}
data = tf.data.Dataset.from_tensor_slices((x, y)).batch(4 * replicas)
slower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.8 * rate)
results = model.fit(data, epochs=3, validation_data=data.take(1), callbacks=[slower], verbose=0).history
results["replicas"] = replicas
results["evaluated"] = model.evaluate(x, y, batch_size=5 * replicas, verbose=0)
results["predicted"] = model.predict(x, batch_size=4 * replicas, verbose=0)["digit"]
with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/model.keras")
    saved = keras.models.load_model(f"{folder}/model.keras")
results["weights"] = np.concatenate([weight.ravel() for weight in saved.get_weights()])
