"""The language model with faults on cue, through the same door as a user's model.

FAULT is `kind:ranks:n`, for those ranks' nth batch. It strikes once, and leaves a file at FAULT_MARK.
Of several cues, each start of the ranks takes the next.
"""

import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from mgpu.model import Block, Loss, Network
from mgpu.models.lstm_lm.task import Data, LstmLm, Model


def _next_cue():
    own = os.environ.get("OMPI_COMM_WORLD_RANK", "none")
    for number, cue in enumerate(os.environ.get("FAULT", "").split()):
        kind, ranks, count = cue.split(":")
        mark = Path(os.environ["FAULT_MARK"] + own + "+" * number)
        if own in ranks.split(",") and not mark.exists():
            return kind, int(count), mark
    return None, None, None


def _in_next_save(act, mark):
    """After this rank has written the weights, and before it writes the optimizer's state."""
    from mgpu.engine import saver

    plain, kinds = saver.fill, []

    def fill(path, *more):
        kinds.append(path.stem)
        if kinds[-2:] == ["weights", "adam_m"]:
            saver.fill = plain
            mark.write_text("saving")
            act()
        return plain(path, *more)

    saver.fill = fill


_CUE = _next_cue()


def _strikes(count):
    kind, number, mark = _CUE
    if number != count or mark.exists():
        return None
    mark.touch()
    if kind == "block":
        threading.Event().wait()
    if kind == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8))
    if kind == "die":
        _in_next_save(lambda: os.kill(os.getpid(), signal.SIGKILL), mark)
    if kind == "slow":
        _in_next_save(lambda: time.sleep(1.5 * int(os.environ["MGPU_HANG_SECONDS"])), mark)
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
                "boost": {"overflow": 1e30, "nan": np.nan}.get(fault, 1),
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
