"""`lstm_lm`'s step as stock Keras has it under `jit_compile=True`, with clipping and Adam."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from recorder import Recorder


def record_stock(recorder: Recorder, settings: Any, rows: int, length: int, precision: str) -> None:
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    model = keras.Sequential(
        [
            keras.Input([length], dtype="int32"),
            keras.layers.Embedding(settings.vocab_size, settings.embedding_size),
            *(
                keras.layers.LSTM(settings.state_size, return_sequences=True)
                for _ in range(settings.num_layers)
            ),
            keras.layers.Dense(settings.vocab_size),
        ]
    )
    optimizer = keras.optimizers.Adam(1e-3, global_clipnorm=1.0)
    optimizer.build(model.trainable_variables)
    weights, owned = model.trainable_variables, [*model.trainable_variables, *optimizer.variables]

    def step(ids: tf.Tensor, *variables: tf.Variable) -> list[tf.Tensor]:
        for variable, given in zip(owned, variables, strict=True):
            variable._value = given  # A tape has no captured variables, only arguments.
        optimizer._trainable_variables_indices = {optimizer._var_key(x): i for i, x in enumerate(weights)}
        with tf.GradientTape() as tape:
            logits = tf.cast(model(ids[:, :-1], training=True), tf.float32)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(ids[:, 1:], logits))
        optimizer.apply(tape.gradient(loss, weights), weights)
        return [loss]

    state = [
        recorder.given(x.shape, tf.as_dtype(x.dtype), state=True, positive=i >= len(weights))
        if x.shape
        else recorder.exact(x.numpy())
        for i, x in enumerate(owned)
    ]
    ids = np.random.default_rng(0).integers(settings.vocab_size, size=[rows, length + 1], dtype=np.int32)
    recorder.call("step", step, [recorder.exact(ids)], state)
    recorder.tape.state_bytes = sum(x.bytes for x in state)
