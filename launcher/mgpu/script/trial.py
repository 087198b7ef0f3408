"""Finding out, from a trace, whether a model treats each row of its batch alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf
from keras.layers import GRU, LSTM, RNN, TextVectorization
from keras.src.utils import tf_utils

from mgpu.script import calls
from mgpu.script.batch_axis.facts import Fact, Mixed, PerRow, summed_power
from mgpu.script.batch_axis.follow import Follower
from mgpu.script.graphs import Unsplittable, leaves, like, traced
from mgpu.script.unconnected import Unconnected


@dataclass
class Findings:
    """Of the models that one step calls."""

    means: dict[keras.Model, list[list[bool]]] = field(default_factory=dict)
    """For each call of one that can be split: whether each figure is a mean over its rows, or else a sum."""
    unsplittable: dict[keras.Model, str] = field(default_factory=dict)
    normalises: bool = False
    random: bool = False
    unconnected: Unconnected = field(default_factory=Unconnected)

    def require_rows_alone(self, model: keras.Model) -> None:
        """The engine needs a call that has no result but an output for each example."""
        if self.normalises:
            raise Unsplittable("batch normalisation needs all rows at once")
        if self.means.get(model) != [[]]:
            raise Unsplittable(self.unsplittable.get(model, "a layer adds a loss or keeps a state"))

    @property
    def obstacles(self) -> str:
        reasons = [f"in the model {model.name}, {why}" for model, why in self.unsplittable.items()]
        return "; ".join(reasons) or "its step calls no keras.Model"


def any_rows(structure: Any) -> tuple[Any, Follower]:
    """The same tensors with their count of rows unknown, and a follower that starts from them."""
    sources: list[tf.Tensor] = []
    counts = set()

    def loosen(x: Any) -> tf.Tensor:
        if not isinstance(x, tf.Tensor):
            raise Unsplittable("its batches are sparse or ragged")
        counts.add(x.shape[0])
        sources.append(tf.compat.v1.placeholder_with_default(x, [None, *x.shape[1:]]))
        return sources[-1]

    loose = calls.pick_rows(structure, loosen)
    if not sources or len(counts - {None}) > 1:
        raise Unsplittable("its inputs do not all have one row for each example")
    return loose, Follower(sources, [PerRow()] * len(sources))


def where(fact: Fact) -> str:
    """Names the operation at which the rows were lost from sight, for the end of a message."""
    return f" (at the {fact.operation} {fact.name})" if isinstance(fact, Mixed) else ""


@contextmanager
def _plain_layers() -> Iterator[None]:
    """Stands in for stock code that the rules cannot read, and that is exact on a part of the batch.

    `mgpu.script.rows` sees to that for batch normalisation, and for the length to which texts are padded.
    """
    vectorize = TextVectorization.call

    def stored_moments(layer: Any, *_: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return layer.moving_mean + 0, layer.moving_variance + 0

    def blank_ids(layer: Any, texts: tf.Tensor) -> Any:
        ids = vectorize(layer, texts)
        if not isinstance(ids, tf.Tensor) or ids.shape.rank != 2:
            return ids
        return tf.zeros([tf.shape(texts)[0], ids.shape[1] or 16], ids.dtype)

    with ExitStack() as stack:
        stack.enter_context(patch.object(calls.Normalization, "_moments", stored_moments))
        stack.enter_context(patch.object(TextVectorization, "call", blank_ids))
        # Keras then counts categories in a plain way.
        stack.enter_context(patch.object(tf_utils, "tf_encode_categorical_inputs", side_effect=ValueError))
        for kind in (LSTM, GRU):  # On a GPU they would call cuDNN.
            stack.enter_context(patch.object(kind, "inner_loop", RNN.inner_loop))
        yield


class _Trial:
    """A model's call on any number of rows. It is traced, and never run."""

    def __init__(self, model: keras.Model, arguments: Any) -> None:
        self.model, graph = model, tf.compat.v1.get_default_graph()
        before = set(graph.get_operations())
        if any(isinstance(x, tf.Tensor) and x.shape.rank == 0 for x in tf.nest.flatten(arguments)):
            raise Unsplittable("its inputs do not all have one row for each example")
        loose, self._follower = any_rows(arguments)
        with _plain_layers():
            call = calls.Isolated(model, loose, calls.weight_values(model))
        self._normalises, self._figures = bool(call.statistics), call.figures
        outputs = [x for x in leaves(call.outputs) if tf.is_tensor(x)]
        if any(x.dtype.size > 4 or x.dtype in (tf.int32, tf.string) for x in outputs):
            raise Unsplittable("it returns numbers that float32 cannot hold")
        self._outputs = [*outputs, *leaves([calls.get_keras_mask(x) for x in outputs])]
        self._operations = set(graph.get_operations()) - before

    def judge(self, found: Findings) -> None:
        users = {user for op in self._operations for x in op.outputs for user in x.consumers()}
        if users - self._operations:
            raise Unsplittable("it keeps a tensor in an attribute for later")
        for fact in map(self._follower.fact, self._outputs):
            if fact != PerRow():
                raise Unsplittable(f"one example's output may depend on the others{where(fact)}")
        powers = [summed_power(self._follower.fact(x)) for x in self._figures]
        if not set(powers) <= {0, -1}:
            raise Unsplittable("it adds a loss or keeps a state that is not a sum or mean over examples")
        found.means.setdefault(self.model, []).append([power == -1 for power in powers])
        found.normalises |= self._normalises
        found.random |= any("Random" in kind for kind in self._follower.kinds)


def examine(step: Callable[[Any], Any], data: Any, unused: keras.Model | None = None) -> Findings:
    """Traces each model that `step` calls. Inside one that cannot be split, traces those that it calls.

    The step does nothing with the results of `unused`, which saves a trace.
    """
    found, trials = Findings(), list[_Trial]()

    def refuse(model: keras.Model, error: Exception) -> None:
        other = f"it cannot be traced for any number of rows ({type(error).__name__})"
        found.unsplittable[model] = str(error) if isinstance(error, Unsplittable) else other

    def attempt(model: keras.Model, arguments: Any) -> Any:
        copies = calls.pick_rows(arguments, tf.identity)  # The call may delete the masks on its inputs.
        outputs = None if model is unused else keras.Layer.__call__(model, *arguments[0], **arguments[1])
        try:
            trials.append(_Trial(model, copies))
        except Exception as error:  # The same call works on the whole batch.
            refuse(model, error)
        return outputs

    def run(*flat: tf.Tensor) -> None:
        with (
            calls.intercepted(attempt, lambda model: model not in found.unsplittable),
            found.unconnected.noting(),
        ):
            step(like(data, flat))
        for trial in trials:
            try:
                trial.judge(found)
            except Exception as error:
                refuse(trial.model, error)

    known = -1
    while known < len(found.unsplittable):
        known, found.means = len(found.unsplittable), {}
        trials.clear()
        traced(run, [*map(tf.TensorSpec.from_tensor, leaves(data))])
    return found


def examine_call(model: keras.Model, data: Any, training: bool) -> Findings:
    """For Keras's own step."""
    return examine(lambda batch: calls.forward(model, batch, training), data, unused=model)
