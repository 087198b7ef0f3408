"""A model whose variables are themselves bfloat16, trained whole and then through LoRA."""

import keras
import numpy as np
from keras import layers

keras.config.set_dtype_policy("bfloat16")
ids = np.random.randint(1000, size=(16, 4))
stack = [layers.Embedding(1000, 8), layers.Dense(40, "tanh"), layers.Dense(8), layers.Dense(1000)]
model, results = keras.Sequential([keras.Input((4,), dtype="int32"), *stack]), {}
model.set_weights([np.random.normal(0, 0.5, w.shape) for w in model.get_weights()])
for name in ("whole", "lora"):
    if name == "lora":
        stack[0].trainable = stack[3].trainable = False
        stack[1].enable_lora(2)
    optimizer = keras.optimizers.SGD(0.5, momentum=0.5)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    results[f"bfloat16 {name} loss"] = model.fit(ids, ids, batch_size=8, epochs=4, verbose=0).history["loss"]
    results[f"bfloat16 {name} weights"] = [np.linalg.norm(w.astype(float)) for w in model.get_weights()]
    results[f"{name} types"] = [w.dtype == "bfloat16" for w in model.weights]
keras.config.set_dtype_policy("float32")
