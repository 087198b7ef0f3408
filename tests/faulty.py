"""The language model with faults on cue, through the same door as a user's model.

FAULT is `kind:ranks:n`, for those ranks' nth batch. Each strikes once, and leaves a file at FAULT_MARK.
"""

import itertools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from mgpu.model import Block, Loss, Network
from mgpu.models.lstm_lm.task import Data, LstmLm, Model


def _strikes(count):
    kind, rank, number = os.environ.get("FAULT", "none:x:0").split(":")
    own = os.environ.get("OMPI_COMM_WORLD_RANK", "none")
    if own not in rank.split(",") or int(number) != count:
        return None
    mark = Path(os.environ["FAULT_MARK"] + own)
    if mark.exists():
        return None
    mark.touch()
    if kind in ("grandchild", "raise"):
        sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
        mark.write_text(str(subprocess.Popen(sleeper, start_new_session=True).pid))
    if kind == "raise":
        threading.Thread(target=time.sleep, args=[600]).start()
        raise ValueError("the disk ate my batch")
    return kind


class Faulty(LstmLm):
    def __init__(self, model: Model, data: Data):
        super().__init__(model, data)

    def examples(self, folder, split):
        windows, calls = super().examples(folder, split), itertools.count()
        plain = windows.collate

        def collate(indices, rows, lengths):
            fault = _strikes(next(calls)) if len(indices) and split == "train" else None
            extras = {
                "ballast": 1 << 28 if fault == "memory" else 1,
                "boost": 1e30 if fault == "overflow" else 1,
            }
            return plain(indices, rows, lengths) | {
                k: np.full((lengths[0], rows), v, np.float32) for k, v in extras.items()
            }

        windows.collate = collate
        return windows

    def network(self, folder):
        import keras
        import tensorflow as tf

        class Saboteur(keras.Layer):
            """The identity, whose backward pass allocates and scales as the batch says, unplanned."""

            def call(self, x, ballast, boost, training=False):
                def gradient(dy):
                    one = tf.reduce_max(tf.fill([tf.cast(ballast[0, 0], tf.int32)], 1.0))
                    return dy * tf.cast(one * boost[0, 0], dy.dtype)

                return tf.custom_gradient(lambda x: (tf.identity(x), gradient))(x)

        *body, loss = super().network(folder).chain
        saboteur = Block(
            Saboteur(name="saboteur", autocast=False), (loss.hidden, "ballast", "boost"), ("sabotaged",)
        )
        return Network(
            [*body, saboteur, Loss(loss.layer, "sabotaged", loss.targets, loss.mean_over)], causal=True
        )
