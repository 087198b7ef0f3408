"""What Keras's callbacks remember, such as the best loss so far, as JSON and arrays."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple}


def encode(x: Any, arrays: list[np.ndarray]) -> Any:
    """Adds its arrays to `arrays`. Raises TypeError for anything but plain data."""
    if x is None or type(x) in (bool, int, str):
        return x
    if type(x) is float:  # JSON has no infinity, with which a best loss starts.
        return {"float": x.hex()}
    if isinstance(x, np.ndarray | np.generic | tf.Tensor) and (array := np.asarray(x)).dtype != object:
        arrays.append(array)
        return {"array": len(arrays) - 1, "dtype": str(array.dtype), "shape": array.shape}
    if type(x) in _CONTAINERS.values():
        return {"container": type(x).__name__, "items": [encode(item, arrays) for item in x]}
    if type(x) is dict:
        return {"pairs": [[encode(key, arrays), encode(value, arrays)] for key, value in x.items()]}
    raise TypeError(f"{type(x)} is not plain data")


def decode(x: Any, arrays: Sequence[np.ndarray]) -> Any:
    """The `arrays` are bytes."""
    match x:
        case {"float": text}:
            return float.fromhex(text)
        case {"array": index, "dtype": dtype, "shape": shape}:
            return arrays[index].view(dtype).reshape(shape)[()]
        case {"container": kind, "items": items}:
            return _CONTAINERS[kind](decode(item, arrays) for item in items)
        case {"pairs": pairs}:
            return {decode(key, arrays): decode(value, arrays) for key, value in pairs}
    return x


def _leaves(x: Any) -> list[Any]:
    if type(x) in (list, tuple, dict):
        return [leaf for item in (x.values() if type(x) is dict else x) for leaf in _leaves(item)]
    return [x]


class CallbackState:
    """The attributes that callbacks have set since training began. The script itself gives the others."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        """`CSVLogger` remembers only whether its file has a heading, which it finds out again."""
        self._callbacks = [x for x in callbacks if not isinstance(x, keras.callbacks.CSVLogger)]
        self._before = [{name: _leaves(value) for name, value in vars(x).items()} for x in self._callbacks]

    def variables(self) -> list[Any]:
        leaves = (leaf for own in self._before for leaves in own.values() for leaf in leaves)
        return [leaf for leaf in leaves if isinstance(leaf, keras.Variable | tf.Variable)]

    def changes(self, arrays: list[np.ndarray]) -> list[tuple[str, dict[str, Any]]]:
        found = []
        for callback, before in zip(self._callbacks, self._before, strict=True):
            changed = {}
            for name, value in vars(callback).items():
                if name not in before or [*map(id, _leaves(value))] != [*map(id, before[name])]:
                    with suppress(TypeError):
                        changed[name] = encode(value, arrays)
            found.append((type(callback).__qualname__, changed))
        return found

    def restore(self, changes: list[tuple[str, dict[str, Any]]], arrays: Sequence[np.ndarray]) -> None:
        """Callbacks are matched by their class and order, so the script may have gained or lost some."""
        waiting = list(self._callbacks)
        for kind, changed in changes:
            if callback := next((x for x in waiting if type(x).__qualname__ == kind), None):
                waiting.remove(callback)
                for name, value in changed.items():
                    _set(callback, name, decode(value, arrays))


def _set(callback: keras.callbacks.Callback, name: str, value: Any) -> None:
    """The script may hold the same list or dictionary as the callback."""
    present = vars(callback).get(name)
    if isinstance(present, list) and isinstance(value, list):
        present[:] = value
    elif isinstance(present, dict) and isinstance(value, dict):
        present.clear()
        present.update(value)
    else:
        vars(callback)[name] = value
