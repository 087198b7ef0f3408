"""As Horovod's manual has it. Prints each rank's weights beside those of one device on the whole batches."""

import json

import horovod.tensorflow.keras as hvd
import keras
import numpy as np
import tensorflow as tf
from horovod.tensorflow import DistributedGradientTape, broadcast_variables

hvd.init()
x, y = np.random.default_rng(0).random((24, 3)), np.random.default_rng(1).random(24)
own = slice(hvd.rank(), None, hvd.size())


def build(seed, optimizer):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def flat(model):
    return np.concatenate([*map(np.ravel, model.get_weights())]).tolist()


alone = build(0, keras.optimizers.Adam(0.05))
alone.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)

model = build(hvd.rank(), hvd.DistributedOptimizer(keras.optimizers.Adam(0.05)))
callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()]
model.fit(x[own], y[own], batch_size=8 // hvd.size(), epochs=2, shuffle=False, callbacks=callbacks, verbose=0)
fitted = flat(model)
warmup = hvd.callbacks.LearningRateWarmupCallback(0.05, warmup_epochs=1)
model.fit(x[own], y[own], batch_size=4, callbacks=[warmup], verbose=0)

looped = build(hvd.rank(), keras.optimizers.Adam(0.05))
broadcast_variables(looped.variables, 0)
for batch in [*np.split(np.arange(24), 3)] * 2:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((looped(x[batch][own])[:, 0] - y[batch][own]) ** 2)
    gradients = DistributedGradientTape(tape).gradient(loss, looped.trainable_variables)
    looped.optimizer.apply(gradients, looped.trainable_variables)
# In one write, so that the other rank's line cannot come between this one and its end.
print(json.dumps({"alone": flat(alone), "fitted": fitted, "looped": flat(looped)}) + "\n", end="")
