"""Running a Keras script in the command's own process, which directs the ranks and is not one of them."""

import gc
import os
import sys
from collections.abc import Callable
from typing import Any

import mpi4py

from mgpu.cluster.restarts import Restarts
from mgpu.frontends.keras.originals import Originals
from mgpu.frontends.keras.ranks import Ranks
from mgpu.frontends.keras.request import Request
from mgpu.frontends.keras.signals import Signals
from mgpu.frontends.python import execute, flush_files
from mgpu.worker.device_setup import fast_kernels


class ScriptProcess:
    """Sets this process up for a script, runs it, and ends its ranks."""

    def __init__(
        self, restarts: Restarts, originals: Originals, show: Callable[[dict[str, Any]], None]
    ) -> None:
        self._restarts, self._originals, self._show = restarts, originals, show
        self.signals = Signals()
        self._stop: Callable[[bool], None] = lambda orderly: None
        self.distributed = False
        """Whether the devices have trained anything."""

    def run(self, request: Request) -> int:
        """Returns the script's exit status."""
        restarts, ranks = self._restarts, None
        if not request.dry_run and (restarts.hardware.count > 1 or restarts.hardware.gpu):
            ranks = Ranks(restarts.job, self._show)  # They start while this process imports TensorFlow.
            self._stop = ranks.stop
        os.environ.update(fast_kernels(), KERAS_BACKEND="tensorflow")
        if not restarts.hardware.gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        mpi4py.rc.initialize = False  # The engine's modules import MPI, but this process is no rank.
        gc.disable()  # Importing makes millions of objects and frees few.

        import tensorflow as tf

        # The script still finds the GPUs listed, and Keras chooses XLA as it would. Only the ranks use them.
        tf.config.set_visible_devices([], "GPU")
        stand_ins = [tf.config.LogicalDeviceConfiguration()] * restarts.hardware.count  # For a strategy.
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], stand_ins)

        from mgpu.frontends.keras import hooks
        from mgpu.frontends.keras.director import Director
        from mgpu.frontends.keras.imports import ImportWatcher
        from mgpu.frontends.keras.session import Session

        director = Director(restarts, self.signals, self._show, ranks)
        session, self._stop = Session(request, director, self.signals, self._originals), director.stop
        hooks.install(session)
        gc.freeze()
        gc.enable()
        sys.meta_path.insert(0, ImportWatcher(session))
        os.register_at_fork(after_in_child=director.variables.forget)
        self._originals.watch()
        self._originals.keeping = self._originals.removes_new = request.dry_run
        self.signals.install()
        try:
            return execute(request.program)
        finally:
            self.distributed = session.distributed

    def end(self, orderly: bool) -> None:
        """Ends the ranks, and puts back the files of a script that has been stopped before it trained."""
        with self.signals.held():
            if not orderly:
                flush_files()
            self._originals.restore()
            self._stop(orderly)
