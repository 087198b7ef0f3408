"""What happens when a script imports a library that mgpu must know of: Horovod, or Keras 2."""

import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from mgpu.errors import InputError
from mgpu.frontends.keras.request import Halt
from mgpu.frontends.keras.session import Session

_LEGACY_SWITCH = "TF_USE_LEGACY_KERAS"
_TO_KERAS_3 = f"To use the devices, import keras in place of tf_keras, and leave {_LEGACY_SWITCH} unset."


class ImportWatcher:
    """Stands first in `sys.meta_path`."""

    def __init__(self, session: Session) -> None:
        self._session, self._has_horovod = session, find_spec("horovod") is not None
        if "tf_keras" in sys.modules:
            self._guard(sys.modules["tf_keras"])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "horovod" and self._has_horovod and not self._session.stepped:
            self._session.request.horovod()
        if name == "tensorflow.keras" and os.environ.get(_LEGACY_SWITCH) in ("1", "true", "True"):
            self._require_keras_2_already_chosen()
        if name != "tf_keras" or not (spec := PathFinder.find_spec(name)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_guard(module: ModuleType) -> None:
            execute(module)
            self._guard(module)

        loader.exec_module = execute_and_guard
        return spec

    def _require_keras_2_already_chosen(self) -> None:
        """TensorFlow has read the switch before the script could set it, and would hand out Keras 3."""
        if not any("tf_keras" in folder.split(os.sep) for folder in sys.modules["tensorflow"].__path__):
            text = f"The script sets {_LEGACY_SWITCH}, but mgpu cannot train with Keras 2. {_TO_KERAS_3}"
            self._session.halt(Halt(InputError(text)))

    def _guard(self, keras_2: Any) -> None:
        """Many libraries import Keras 2 in passing, so only training with it counts."""
        optimizers = keras_2.optimizers
        for owner, name in (
            (keras_2.Model, "fit"),
            (optimizers.Optimizer, "apply_gradients"),
            (optimizers.legacy.Optimizer, "apply_gradients"),
        ):
            setattr(owner, name, self._guarded(getattr(owner, name)))

    def _guarded(self, train: Callable[..., Any]) -> Callable[..., Any]:
        session = self._session

        @functools.wraps(train)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if session.request.dry_run or not session.is_the_device:
                text = f"The script trains with Keras 2 (tf_keras), which mgpu cannot split. {_TO_KERAS_3}"
                session.halt(Halt(InputError(text)))
            session.note(f"The script trains with Keras 2 (tf_keras), as in plain Python. {_TO_KERAS_3}")
            session.stepped = True
            return train(*args, **kwargs)

        return guarded
