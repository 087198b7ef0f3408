"""Small models under a strategy, each with one thing that few have."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
X = (np.random.rand(24, 4) * np.linspace(1, 3, 24)[:, None]).astype("float32")
Y = np.random.rand(24, 2).astype("float32")
results = {}


def record(name, model, figures):
    results.update({f"{name} {key}": values for key, values in figures.items()})
    results[f"{name} weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])


def train(name, build, optimizer=lambda: optimizers.SGD(0.1), x=X, scope=strategy, **settings):
    with scope.scope():
        model = keras.Sequential([*build(), layers.Dense(2)], name=name)
        model.build(x.shape)
        model.compile(optimizer(), **{"loss": "mse"} | settings)
    record(name, model, model.fit(x, Y, batch_size=12, epochs=2, shuffle=False, verbose=0).history)
    return model


def eager_loss(y_true, y_pred):
    errors = tf.py_function(lambda a, b: tf.reduce_mean((a - b) ** 2, -1), [y_true, y_pred], tf.float32)
    return tf.ensure_shape(errors, [None])


train("synchronised", lambda: [layers.Dense(3), layers.BatchNormalization(synchronized=True, momentum=0.5)])
train("averaged", lambda: [layers.Dense(3)], lambda: optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
train("scaled", lambda: [layers.Dense(3)], lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1)))
train("in_python", lambda: [layers.Dense(3)], loss=eager_loss)
train("lookup", lambda: [layers.IntegerLookup(vocabulary=[1, 2], output_mode="count")], x=X.astype(int))
model = train("several_steps", lambda: [layers.Dense(3)], steps_per_execution=2)
record("on_batch", model, {"loss": model.train_on_batch(X, Y), "guess": model.predict_on_batch(X)})
train("one_device", lambda: [layers.Dense(3)], scope=tf.distribute.OneDeviceStrategy("/cpu:0"))

frozen = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
with strategy.scope():
    weight = tf.Variable(tf.ones([2]))


@tf.function
def step_without_optimizer(x):
    """Each replica moves its own copy, and reads a model from outside the scope."""
    own = tf.cast(1 + tf.distribute.get_replica_context().replica_id_in_sync_group, tf.float32)
    weight.assign_sub(0.1 * own * weight * tf.reduce_mean(frozen(x), 0))


def share(context):
    return tf.data.Dataset.from_tensor_slices(X).batch(context.get_per_replica_batch_size(12))


for batch in strategy.distribute_datasets_from_function(share):
    strategy.run(step_without_optimizer, args=(batch,))
results["own weights"] = [part.numpy() for part in strategy.experimental_local_results(weight)]
