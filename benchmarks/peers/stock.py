"""An ordinary Keras script. Arguments: `lstm_lm`, `cnn` or `tiny`, a precision, and perhaps one option.

The option is `horovod` for that port, or `xla` for many steps of `lstm_lm` under XLA, which rules out cuDNN.
Prints the median seconds of a step, after the first quarter.
"""

import statistics
import sys
import time

import keras
import numpy as np
from keras import layers

name, precision, *option = sys.argv[1:]
horovod, xla = option == ["horovod"], option == ["xla"]
keras.config.set_dtype_policy("mixed_bfloat16" if precision == "bfloat16" else "float32")
if name == "lstm_lm":
    batch, ids = 64, np.random.randint(32_000, size=(64 * (1000 if xla else 8), 33))
    x, y = ids[:, :-1], ids[:, 1:]
    recurrent = [
        layers.LSTM(1024, return_sequences=True, use_cudnn=False if xla else "auto") for _ in range(2)
    ]
    body = [layers.Embedding(32_000, 512), *recurrent, layers.Dense(32_000)]
elif name == "tiny":
    batch, x, y = 32, np.random.rand(32 * 3000, 8).astype("float32"), np.random.randint(10, size=32 * 3000)
    body = [layers.Dense(16, activation="relu"), layers.Dense(10)]
else:
    batch, x, y = (
        128,
        np.random.rand(128 * 120, 28, 28, 1).astype("float32"),
        np.random.randint(10, size=128 * 120),
    )
    body = [
        part for n in (32, 64) for part in (layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D())
    ]
    body += [layers.Flatten(), layers.Dropout(0.5), layers.Dense(10)]
model, optimizer = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *body]), keras.optimizers.Adam()
ends: list[float] = []
callbacks = [
    keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter()))
]
if horovod:
    import horovod.tensorflow.keras as hvd

    hvd.init()
    optimizer, batch = hvd.DistributedOptimizer(optimizer), batch // hvd.size()
    x, y = x[hvd.rank() :: hvd.size()], y[hvd.rank() :: hvd.size()]
    callbacks.append(hvd.callbacks.BroadcastGlobalVariablesCallback(0))
model.compile(
    optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=xla or "auto"
)
model.fit(x, y, batch_size=batch, callbacks=callbacks, verbose=0)
print(statistics.median(np.diff(ends)[len(ends) // 4 :]))
