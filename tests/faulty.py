"""The language model with faults on cue, through the same door as a user's model.

FAULT is `kind:ranks:n`, for those ranks' nth batch. It strikes once, and leaves a file at FAULT_MARK.
Of several cues, each start of the ranks takes the next. The kinds that strike in a save take n as its step.
With `crowded`, every validation batch of over n rows runs out of memory.

Run as a program, this is the `mgpu` command with a watchdog whose clock runs only during the faults that
test it. So however slow the machine is, no other pause is taken for a frozen rank.
"""

import contextlib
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


def _clock():
    """The watchdog's time passes while this file exists."""
    return Path(os.environ["FAULT_MARK"] + "clock")


def _in_save(act):
    """After this rank has written the weights of the cue's step, and before the optimizer's state."""
    from mgpu.engine import saver

    _, number, mark = _CUE
    write, fill, steps = saver.Saver._write, saver.fill, []

    def noting(self, partial, step, state):
        steps.append(step)
        return write(self, partial, step, state)

    def striking(path, *more):
        if steps[-1] == number and path.stem == "adam_m" and not mark.exists():
            mark.touch()
            act()
        return fill(path, *more)

    saver.Saver._write, saver.fill = noting, striking


def _dawdle():
    """Until the launcher below has seen the watchdog's limit pass twice, and has had its SIGTERM."""
    _clock().touch()
    while _clock().exists():
        time.sleep(0.1)


def _fill_the_disk():
    with contextlib.suppress(OSError), open(os.environ["FILLER"], "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


_CUE = _next_cue()
_IN_SAVE = {"die": lambda: os.kill(os.getpid(), signal.SIGKILL), "slow": _dawdle}


def _strikes(count):
    kind, number, mark = _CUE
    if kind in (*_IN_SAVE, "crowded") or number != count or mark.exists():
        return None
    mark.touch()
    if kind == "block":
        _clock().touch()
        threading.Event().wait()
    if kind == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8))
    if kind == "fill":
        _fill_the_disk()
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
        if _CUE[0] == "slow" and split == "train":
            self.diary = open(os.environ["FAULT_MARK"] + "diary", "w")  # noqa: SIM115
            self.diary.write("left open")
        if _CUE[0] in _IN_SAVE and split == "train":
            _in_save(_IN_SAVE[_CUE[0]])

        def collate(indices, rows, lengths):
            fault = _strikes(next(calls)) if len(indices) and split == "train" else None
            extras = {
                "ballast": 1 << 28 if fault == "memory" else 1,
                "crowd": 1 << 28 if _CUE[0] == "crowded" and split == "valid" and rows > _CUE[1] else 1,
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
            """The identity, whose passes allocate and scale as the batch says, unplanned."""

            def call(self, x, crowd, ballast, boost, training=False):
                x *= tf.cast(tf.reduce_max(tf.fill([tf.cast(crowd[0, 0], tf.int32)], 1.0)), x.dtype)

                def gradient(dy):
                    one = tf.reduce_max(tf.fill([tf.cast(ballast[0, 0], tf.int32)], 1.0))
                    return dy * tf.cast(one * boost[0, 0], dy.dtype)

                return tf.custom_gradient(lambda x: (tf.identity(x), gradient))(x)

        *body, loss = super().network(folder).chain
        saboteur = Block(
            Saboteur(name="saboteur", autocast=False),
            (loss.hidden, "crowd", "ballast", "boost"),
            ("sabotaged",),
        )
        return Network(
            [*body, saboteur, Loss(loss.layer, "sabotaged", loss.targets, loss.mean_over)], causal=True
        )


def _launch():
    from mgpu.cli.main import main
    from mgpu.cluster.watchdog import Watchdog, hang_seconds

    check, slow = Watchdog.check, []

    def check_during_faults(self, elapsed, training):
        if not _clock().exists():
            return check(self, 0, training)
        if lost := check(self, elapsed, training):
            _clock().unlink()
        elif any("_dawdle" in heartbeat["stack"] for heartbeat in self.heartbeats.values()):
            slow.append(min(elapsed, 1))
            if sum(slow) > 2 * hang_seconds():
                signal.raise_signal(signal.SIGTERM)
                _clock().unlink()
        return lost

    Watchdog.check = check_during_faults
    main()


if __name__ == "__main__":
    _launch()
