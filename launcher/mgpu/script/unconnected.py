"""The gradients that a script's own step finds to be None, which its step on split rows must find so too.

Sums over ranks turn a missing gradient into zeros, and an optimizer lets a weight decay or coast on zeros.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf

Request = tuple[tuple[int, ...], int]
"""The ids of the variables that a tape is asked about, and how often it was asked about those before."""


@contextmanager
def _through(change: Callable[[Request, list[Any]], list[Any]]) -> Iterator[None]:
    """Passes the flat results of every tape's `gradient` for variables through `change`."""
    plain, asked = tf.GradientTape.gradient, Counter[tuple[int, ...]]()

    def gradient(tape: tf.GradientTape, target: Any, sources: Any, *more: Any, **options: Any) -> Any:
        results = plain(tape, target, sources, *more, **options)
        ids = tuple(id(x) for x in tf.nest.flatten(sources) if isinstance(x, tf.Variable | keras.Variable))
        if not ids:
            return results
        asked[ids] += 1
        return tf.nest.pack_sequence_as(results, change((ids, asked[ids] - 1), tf.nest.flatten(results)))

    with patch.object(tf.GradientTape, "gradient", gradient):
        yield


class Unconnected:
    def __init__(self) -> None:
        self._missing: dict[Request, set[int]] = {}

    def noting(self) -> AbstractContextManager[None]:
        """Surrounds a trace of the script's own step."""

        def note(request: Request, gradients: list[Any]) -> list[Any]:
            self._missing[request] = {place for place, d in enumerate(gradients) if d is None}
            return gradients

        return _through(note)

    def restoring(self) -> AbstractContextManager[None]:
        """Surrounds a trace of the split step."""

        def restore(request: Request, gradients: list[Any]) -> list[Any]:
            missing = self._missing.get(request, set())
            return [None if place in missing else d for place, d in enumerate(gradients)]

        return _through(restore)
