"""The links that a Keras model is turned into. All but a `Segment` can be sent to the other ranks."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import get_stateless_scope

from mgpu.engine.backward_split import Tensors
from mgpu.engine.chain import Chain, Specs
from mgpu.layers.tracing import bound
from mgpu.layers.vocabulary import Softmax, Table
from mgpu.model import NOISE, Link, Total
from mgpu.script.graphs import Unsplittable
from mgpu.script.outline import Values
from mgpu.script.recurrent import lean_recurrences
from mgpu.script.variables import unstored

SHARES = "shares"
"""A field whose rows all hold the part's share of the batch, 1 unless it is empty, and each loss's factor."""


@dataclass(frozen=True, eq=False)
class Weight:
    """What the engine needs to know of a Keras variable."""

    path: str
    shape: tuple[int, ...]
    trainable: bool
    _autocast: bool
    _initializer = None
    """Its values come from the script."""


@dataclass(frozen=True)
class Sum(Total):
    """Adds `costs` to the loss, anywhere in the chain. `tally` is summed over the batch for the metrics."""

    name: str = ""
    tally: tuple[str, ...] = ()

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.costs, *self.tally)


class Rows(Table):
    def __init__(self, name: str, size: int, width: int) -> None:
        with unstored():
            super().__init__(name, size, width, keras.initializers.Zeros())

    def __reduce__(self) -> Any:
        return Rows, (self.name, self.size, self.width)


class Classes(Softmax):
    def __init__(self, name: str, table: Rows, smoothing: float) -> None:
        with unstored():
            super().__init__(name, table, smoothing)

    def __reduce__(self) -> Any:
        return Classes, (self.name, self.table, self.smoothing)


@dataclass(eq=False)
class Segment:
    """Some of a model's steps, as the layer of a block."""

    name: str
    reads: tuple[str, ...]
    held: list[tuple[Weight, keras.Variable]]
    seeds: list[keras.Variable]
    frozen: set[str]
    """Inputs that need no gradient."""
    work: Callable[[Values], Tensors]

    @property
    def weights(self) -> list[Weight]:
        return [weight for weight, _ in self.held]

    def __call__(self, *inputs: tf.Tensor, training: bool) -> Tensors:
        pairs = zip(self.reads, inputs, strict=True)
        values = {name: tf.stop_gradient(x) if name in self.frozen else x for name, x in pairs}
        given = get_stateless_scope().get_current_value
        stand_ins = [given(weight) if variable.ndim else given(weight)[0] for weight, variable in self.held]
        for state in self.seeds:  # So that a pass which is recomputed draws the same numbers.
            with tf.init_scope():
                start = zlib.crc32(f"{self.name} {state._value.numpy()}".encode()) >> 1
            stand_ins.append(tf.cast(tf.stack([start, values[NOISE][0]]), state.dtype))
        variables = [*(variable for _, variable in self.held), *self.seeds]
        with bound(variables, stand_ins), lean_recurrences():
            results, now = self.work(values), get_stateless_scope().get_current_value
            if any(now(v) is not x for (_, v), x in zip(self.held, stand_ins, strict=False)):
                raise Unsplittable(f"{self.name} changes its own weights")
        return results


@dataclass(eq=False)
class KerasChain(Chain):
    links: list[Link]
    specs: Specs
    fields: set[str]
    dtype: tf.DType
    sparse: set[str] = field(default_factory=set)
    """The weights whose gradients Keras would hold as a list of rows."""
    causal: bool = False
    states: dict[str, list[tf.TensorSpec]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.states, self.loss = {link.name: [] for link in self.links}, self.links[-1]  # type: ignore[assignment]
