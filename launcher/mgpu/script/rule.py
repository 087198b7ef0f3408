"""What the ranks need to know of the script's optimizer, and how its variables match their copies'."""

import re
from dataclasses import dataclass
from typing import Any, Self

import keras
import tensorflow as tf

from mgpu.script.graphs import Unsplittable

_NAMES = "SGD RMSprop Adam AdamW Adadelta Adagrad Adamax Nadam Lion Ftrl"
_ELEMENTWISE = [getattr(keras.optimizers, name) for name in _NAMES.split()]

Key = tuple[str, str]
"""A weight's name and a kind of state. State of the whole optimizer has an empty name."""


@dataclass(frozen=True)
class Order:
    """For one update."""

    scale: float
    """Of the loss, and so of the gradients."""
    rate: float
    number: int
    """Of earlier updates."""


@dataclass(frozen=True)
class Rule:
    kind: type[keras.Optimizer]
    config: dict[str, Any]
    clipnorm: float | None
    global_clipnorm: float | None
    scaled: bool
    """A step whose gradient overflows is skipped."""

    @classmethod
    def of(cls, outer: keras.Optimizer, variables: list[keras.Variable]) -> Self:
        inner = unwrapped(outer)
        if type(inner) not in _ELEMENTWISE or inner.gradient_accumulation_steps:
            raise Unsplittable(f"this {type(inner).__name__} optimizer needs whole gradients")
        if constrained := [v.path for v in variables if v.constraint]:
            raise Unsplittable(f"{constrained[0]} has a constraint")
        own = {id(v) for v in inner.variables}
        for name, x in vars(inner).items():
            if isinstance(x, keras.Variable | tf.Variable) and id(x) not in own:
                raise Unsplittable(f"its optimizer's {name} is a variable")
        bare = object.__new__(type(inner))
        vars(bare).update(vars(inner), _learning_rate=None)  # A schedule need not have a configuration.
        config = bare.get_config() | dict.fromkeys(["clipnorm", "global_clipnorm", "loss_scale_factor"])
        return cls(type(inner), config, inner.clipnorm, inner.global_clipnorm, inner is not outer)

    def copy(self, shapes: list[tuple[int, ...]], decayed: list[bool]) -> tuple[keras.Optimizer, list[Any]]:
        """An optimizer like the script's, and the new variables that it updates."""
        optimizer = self.kind(**self.config)
        variables = [keras.Variable("zeros", shape, name=f"w{i}") for i, shape in enumerate(shapes)]
        optimizer.exclude_from_weight_decay([v for v, on in zip(variables, decayed, strict=True) if not on])
        optimizer.build(variables)
        return optimizer, variables

    def owners(self, count: int) -> list[tuple[int | None, str]]:
        """Of the `state` of such an optimizer over `count` variables."""
        return [owner(v) for v in state(self.copy([(1,)] * count, [True] * count)[0])]


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    return optimizer.inner_optimizer if type(optimizer) is keras.optimizers.LossScaleOptimizer else optimizer


def state(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Without the step count and the rate, which come with each order."""
    given = (id(optimizer._iterations), id(optimizer._learning_rate))
    return [v for v in optimizer.variables if id(v) not in given]


def owner(variable: keras.Variable) -> tuple[int | None, str]:
    """For the state of a `copy`: the index of the variable that it belongs to, and its kind."""
    found = re.fullmatch(r"w(\d+)_(.+)", variable.name)
    return (int(found[1]), found[2]) if found else (None, "scalar")
