"""`lstm_lm` in stock Keras on two ranks. Arguments: `horovod` or `mirrored`, and a precision.

Started by mpirun. Prints tokens/s. It does not clip gradients, which mgpu's recipe does.
"""

import json
import os
import statistics
import sys
import time

tool, precision = sys.argv[1:]
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
workers = ["127.0.0.1:23451", "127.0.0.1:23452"]
os.environ["TF_CONFIG"] = json.dumps(
    {"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}}
)

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

WORDS, BATCH, LENGTH = 32_000, 64, 32

tf.config.threading.set_intra_op_parallelism_threads(1)
keras.config.set_dtype_policy("mixed_bfloat16" if precision == "bfloat16" else "float32")
if tool == "horovod":
    import horovod.tensorflow as hvd

    hvd.init()
    strategy = tf.distribute.get_strategy()
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

with strategy.scope():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input([LENGTH], dtype="int32"),
            keras.layers.Embedding(WORDS, 512),
            keras.layers.LSTM(1024, return_sequences=True),
            keras.layers.LSTM(1024, return_sequences=True),
            keras.layers.Dense(WORDS),
        ]
    )
    optimizer = keras.optimizers.Adam(1e-3)
    optimizer.build(model.trainable_variables)


def replica_step(ids: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        logits = tf.cast(model(ids[:, :-1], training=True), tf.float32)
        loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(ids[:, 1:], logits)) / (
            BATCH * LENGTH
        )
    if tool == "horovod":
        tape = hvd.DistributedGradientTape(tape, op=hvd.Sum)
    gradients = tape.gradient(loss, [variable.value for variable in model.trainable_variables])
    optimizer.apply(gradients, model.trainable_variables)
    return loss


step = tf.function(lambda ids: strategy.run(replica_step, [ids]))
seconds = []
for _ in range(8):
    batch = tf.random.uniform([BATCH // 2, LENGTH + 1], maxval=WORDS, dtype=tf.int32)
    start = time.perf_counter()
    float(strategy.experimental_local_results(step(batch))[0])
    seconds.append(time.perf_counter() - start)
if rank == 0:
    print(BATCH * LENGTH / statistics.median(seconds[2:]))
