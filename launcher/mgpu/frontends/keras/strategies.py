"""Scripts that use `tf.distribute`.

TensorFlow's own `MirroredStrategy` traces the step, on logical devices of the host that stand for the ranks.
So the replicas' batches, loss scaling and statistics are TensorFlow's, and each replica's part of that graph
goes to a rank.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from mgpu.errors import InputError
from mgpu.frontends.keras.request import Halt
from mgpu.frontends.keras.session import Session

_WITH_SERVERS = ("Server", "MultiWorkerMirroredStrategy", "ParameterServerStrategy")
"""These would open TensorFlow's gRPC port, which runs the graphs of whoever reaches it."""


def take_over_strategies(session: Session) -> None:
    create, restarts = tf.distribute.MirroredStrategy.__init__, session.director.restarts

    def refuse(text: str) -> NoReturn:
        session.halt(Halt(InputError(text)))

    @functools.wraps(create)
    def create_on_stand_ins(strategy: Any, devices: Any = None, cross_device_ops: Any = None) -> None:
        count = restarts.hardware.count
        if devices and len(devices) != count:
            refuse(
                f"The script's MirroredStrategy names {len(devices)} devices, which is part of its "
                f"mathematics, but this launch has {count}. Launch it on {len(devices)}."
            )
        if restarts.least_devices:
            refuse("A MirroredStrategy would train differently on fewer devices. Leave out --min-devices.")
        stand_ins = [f"/device:CPU:{replica}" for replica in range(count)]
        create(strategy, stand_ins, tf.distribute.ReductionToOneDevice())

    def refusing(name: str) -> Callable[..., NoReturn]:
        return lambda *_, **__: refuse(
            f"tf.distribute.{name} needs TensorFlow's gRPC server, which mgpu never starts. "
            "Use tf.distribute.MirroredStrategy(), which spans all hosts of a launch."
        )

    tf.distribute.MirroredStrategy.__init__ = create_on_stand_ins
    tf.distribute.experimental.CentralStorageStrategy.__init__ = lambda *_, **__: refuse(
        "mgpu cannot take the place of CentralStorageStrategy. Use tf.distribute.MirroredStrategy()."
    )
    for name in _WITH_SERVERS:
        getattr(tf.distribute, name).__init__ = refusing(name)
