"""Keeping the script's variables true while the ranks hold copies, or the only fresh value.

A variable that is out of date fetches its value when it is used. One that has been used may have been
changed, so it is sent out again before the next step that reads it.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import tensorflow as tf

from mgpu.compat.variables import handle_of
from mgpu.frontends.keras.partition.split_step import Location

Holder = type
"""The kind of work on whose behalf the ranks hold a variable: as a whole copy, or in the engine's store."""


def key_of(variable: tf.Variable) -> int:
    return id(handle_of(variable))


def read(variable: tf.Variable) -> tf.Tensor:
    """The value that this process has, which may be out of date. Reading it this way is no use."""
    return tf.raw_ops.ReadVariableOp(resource=handle_of(variable), dtype=variable.dtype)


def write(variable: tf.Variable, value: tf.Tensor | np.ndarray) -> None:
    tf.raw_ops.AssignVariableOp(
        resource=handle_of(variable), value=tf.convert_to_tensor(value, variable.dtype)
    )


class Variables:
    """Which process has the present value of each variable, by the id of its handle."""

    def __init__(
        self,
        fetch: Callable[[Holder, Location], np.ndarray],
        lock: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`lock()` is a context that keeps out other threads and signal handlers."""
        self._fetch, self._lock = fetch, lock
        self._stale: dict[int, Holder] = {}
        self.current: dict[Holder, dict[int, Location]] = {}
        """The variables whose present value each holder has."""
        self.capturing = False
        """A step is being traced for the ranks, so its graph's own reading of a variable is no use."""
        self._thread = threading.local()
        self._paths: dict[int, tuple[weakref.ref[tf.Variable], str]] = {}
        self._names = Counter[str]()

    def path(self, variable: tf.Variable) -> str:
        """A name that no other variable has."""
        known = self._paths.get(key_of(variable))
        if known is None or known[0]() is not variable:
            self._names[name := variable.name.partition(":")[0]] += 1
            path = name if self._names[name] == 1 else f"{name} ({self._names[name]})"
            known = self._paths[key_of(variable)] = weakref.ref(variable), path
        return known[1]

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """What this thread does inside counts as no use."""
        before, self._thread.unwatched = getattr(self._thread, "unwatched", False), True
        try:
            yield
        finally:
            self._thread.unwatched = before

    def notice(self, handle: tf.Tensor) -> None:
        """The script is about to read or write this variable."""
        key = id(handle)
        on_ranks = any(key in held for held in self.current.values())
        if not on_ranks or getattr(self._thread, "unwatched", False):
            return
        if not (self.capturing and tf.inside_function()):
            with self._lock():
                self.refresh([key])
                self.changed_here({key})

    def refresh(self, keys: Iterable[int] | None = None) -> None:
        """Brings these variables up to date, or all."""
        for key in [*self._stale] if keys is None else self._stale.keys() & keys:
            holder = self._stale[key]
            location = self.current[holder][key]
            with tf.init_scope():
                write(location.variable, self._fetch(holder, location))
            del self._stale[key]

    def discard(self, keys: set[int]) -> None:
        """These variables are about to be overwritten here, so what the ranks have of them is of no use."""
        self._stale = {key: holder for key, holder in self._stale.items() if key not in keys}
        self.changed_here(keys)

    def changed_here(self, keys: set[int]) -> None:
        for held in self.current.values():
            for key in held.keys() & keys:
                del held[key]

    def changed_by(self, holder: Holder, keys: dict[int, Holder]) -> None:
        """`keys` all map to the holder."""
        self._stale.update(keys)
        for held in (held for other, held in self.current.items() if other is not holder):
            for key in held.keys() & keys.keys():
                del held[key]

    def trained(self) -> list[int]:
        """The stale ones that are not an optimizer's."""
        return [key for key, holder in self._stale.items() if self.current[holder][key].variable.trainable]

    def forget(self) -> None:
        """The ranks hold nothing any more, or belong to another process."""
        self._stale, self.current = {}, {}
