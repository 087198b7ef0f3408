"""Mixed precision. The float16 loss scale starts too high, so the first steps are skipped."""

import keras
import numpy as np
from keras import layers

ids = np.random.randint(10, size=(32, 5))
results = {}
for policy in ("mixed_bfloat16", "mixed_float16"):
    keras.config.set_dtype_policy(policy)
    model = keras.Sequential(
        [layers.Embedding(1000, 8), layers.GRU(8), layers.Dense(1000)], name="half_precision"
    )
    optimizer = keras.optimizers.Adam(0.01)
    if policy == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=2.0**40)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    results[policy] = model.fit(ids, ids[:, 0], batch_size=8, epochs=8, verbose=0).history["loss"]
    assert results[policy][-1] < results[policy][0] - 0.1
assert 0 < optimizer.iterations.numpy() < 16
del results["mixed_float16"]  # Rounding decides at which scale it stops overflowing.
keras.config.set_dtype_policy("float32")
