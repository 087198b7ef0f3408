"""A stack of recurrent layers that predicts the next id, in training and one id at a time."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from mgpu.inference.trained import LOGITS, Trained
from mgpu.layers.cells import Recurrent
from mgpu.layers.vocabulary import Softmax, Table
from mgpu.model import NOISE, Block, Link, Lookup, Loss, Network

_SPAN = 256
"""Time steps of a prompt that are read at once. Each has logits for the whole vocabulary."""


def stack(embedding: Table, layers: Sequence[Recurrent], softmax: Softmax) -> Network:
    chain: list[Link] = [Lookup("words", embedding, ids="previous")]
    for layer in layers:
        chain.append(Block(layer, (chain[-1].name, NOISE), (layer.name,), carries_state=True))
    return Network([*chain, Loss(softmax, chain[-1].name, "target", mean_over="tokens")], causal=True)


class Predictor:
    """Predicts the next id, from the state of all layers as one [tensors, rows, units] array."""

    def __init__(self, trained: Trained) -> None:
        layers = trained.carrying
        self.start = np.array([x for layer in layers for x in layer.initial_state(1)])

        def advance(ids: tf.Tensor, state: tf.Tensor) -> dict[str, tf.Tensor]:
            parts = zip(layers, tf.split(state, len(layers)), strict=True)
            values = trained.values({"previous": ids}, {layer.name: tf.unstack(x) for layer, x in parts})
            return {
                "log_probabilities": tf.nn.log_softmax(values[LOGITS][-1]),
                "state": tf.stack([x for layer in layers for x in values.states[layer.name]]),
            }

        state = tf.TensorSpec([len(self.start), None, self.start.shape[-1]])
        self.advance = trained.function(advance, ids=tf.TensorSpec([None, None], tf.int32), state=state)

    def __call__(self, ids: np.ndarray | Sequence[int], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """After [time, rows] `ids`: the [rows, ids] log-probabilities of the next, and the state."""
        ids = np.asarray(ids, np.int32).reshape(-1, state.shape[1])
        for start in range(0, len(ids), _SPAN):
            result = self.advance(ids[start : start + _SPAN], state)
            state = result["state"]
        return result["log_probabilities"].numpy(), result["state"].numpy()
