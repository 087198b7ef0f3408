"""A recurrent text classifier, trained by a hand-written loop around `strategy.run`."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
BATCH = 3 * strategy.num_replicas_in_sync
with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(30, 6),
            layers.LSTM(5),
            layers.Dense(4, kernel_regularizer="l2"),
        ]
    )
    optimizer = keras.optimizers.SGD(0.5, momentum=0.5)
    accuracy, held_out = keras.metrics.SparseCategoricalAccuracy(), keras.metrics.Mean()
entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None)


def train_step(batch):
    ids, labels = batch
    with tf.GradientTape() as tape:
        logits = model(ids, training=True)
        loss = tf.nn.compute_average_loss(entropy(labels, logits), global_batch_size=BATCH)
        loss += tf.nn.scale_regularization_loss(tf.add_n(model.losses))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    accuracy.update_state(labels, logits)
    return loss, logits


@tf.function
def distributed_train_step(batch):
    losses, logits = strategy.run(train_step, args=(batch,))
    return strategy.reduce("SUM", losses, axis=None), losses, strategy.gather(logits, 0)


@tf.function
def test_step(ids, labels):
    held_out.update_state(entropy(labels, model(ids)))


rows = 3 * BATCH + 1  # The last batch leaves all replicas but the first without a row.
data = tf.data.Dataset.from_tensor_slices(
    (np.random.randint(30, size=(rows, 5), dtype="int32"), np.random.randint(4, size=rows))
)
training = strategy.experimental_distribute_dataset(data.shuffle(rows, seed=1).batch(BATCH))
validation = strategy.experimental_distribute_dataset(data.batch(BATCH, drop_remainder=True))
results = {key: [] for key in ("loss", "own loss", "logits", "accuracy", "held out")}
for _ in range(2):
    for batch in training:
        loss, losses, logits = distributed_train_step(batch)
        results["loss"].append(loss)
        results["own loss"].extend(strategy.experimental_local_results(losses))
        results["logits"].extend(logits.numpy())
    for batch in validation:
        strategy.run(test_step, args=batch)
    for key, metric in (("accuracy", accuracy), ("held out", held_out)):
        results[key].append(float(metric.result()))
        metric.reset_state()
results["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
