"""What scripts do around their steps: they pass models to them, checkpoint, export and log."""

import pickle
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

x = np.random.normal(size=(20, 3)).astype("float32")
y = 2 * x[:, :2]
results = {}


def network(*body):
    return keras.Sequential([keras.Input((3,)), *body, layers.Dense(5, "tanh"), layers.Dense(2)])


def weights(model):
    return np.concatenate([weight.ravel()[:200] for weight in model.get_weights()])


def fit(model, inputs=x, size=8, **options):
    return model.fit(inputs, y, size, shuffle=False, verbose=0, **options).history["loss"]


@tf.function
def step(model, optimizer, inputs, scale=1.0):
    with tf.GradientTape() as tape:
        loss = scale * tf.reduce_mean((model(inputs) - inputs[:, :2]) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    with writer.as_default():
        tf.summary.scalar("loss", loss, step=optimizer.iterations.value)


with tempfile.TemporaryDirectory() as folder:
    writer = tf.summary.create_file_writer(f"{folder}/logs")
    for name, optimizer in {"adam": keras.optimizers.Adam(0.1), "sgd": keras.optimizers.SGD(0.1)}.items():
        model = network()
        for number in (1, 2):
            step(model, optimizer, x[: 7 * number], scale=float(number))
        results[f"passed with {name}"] = weights(model)
    writer.flush()
    results["summaries"] = len([*tf.data.TFRecordDataset([*map(str, Path(folder, "logs").iterdir())])])

    model, ids = network(layers.Embedding(1500, 4), layers.Flatten()), np.abs(100 * x).round()
    model.compile("adam", "mse")
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    fit(model, ids)
    saved = checkpoint.save(f"{folder}/checkpoint")
    fit(model, ids)
    checkpoint.restore(saved)
    results["loss after restoring"] = fit(model, ids)
    model.export(f"{folder}/export", verbose=False)
    exported = tf.saved_model.load(f"{folder}/export")
    results["exported"] = exported.serve(ids)
    fit(model, ids)
    results["loss of a pickled copy"] = fit(pickle.loads(pickle.dumps(model)), ids)

for kind in (layers.LSTM, layers.GRU):
    recurrent = kind(3, stateful=True)
    model = keras.Sequential([keras.Input((3, 1), batch_size=4), recurrent, layers.Dense(2)])
    model.compile("sgd", "mse")
    reset = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, layer=recurrent: layer.reset_states())
    results[f"loss of a stateful {kind.__name__}"] = fit(model, x[..., None], 4, epochs=2, callbacks=[reset])
    results[f"stateful {kind.__name__}"] = model.predict(x[:8, :, None], 4, verbose=0)
