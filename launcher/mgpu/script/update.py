"""A Keras optimizer over a rank's own part of the weights.

These optimizers treat each element alone, so copies of the script's one can work on pieces of its
variables. What spans pieces is done around them: clipping by norm, the schedule and the loss scale.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mgpu.checkpoints import WEIGHTS
from mgpu.comm.buffers import after, view, write
from mgpu.comm.world import World
from mgpu.engine.layout import Plan
from mgpu.engine.split import padded
from mgpu.engine.store import Bucket, Store
from mgpu.script.graphs import Unsplittable

_NAMES = "SGD RMSprop Adam AdamW Adadelta Adagrad Adamax Nadam Lion Ftrl"
_ELEMENTWISE = [getattr(keras.optimizers, name) for name in _NAMES.split()]
_WORTH_COMPILING = 1 << 17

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

    @property
    def normed(self) -> bool:
        return bool(self.clipnorm or self.global_clipnorm)

    @classmethod
    def of(cls, outer: keras.Optimizer, variables: list[keras.Variable]) -> "Rule":
        optimizer = unwrapped(outer)
        if type(optimizer) not in _ELEMENTWISE or optimizer.gradient_accumulation_steps:
            raise Unsplittable(f"this {type(optimizer).__name__} optimizer needs whole gradients")
        if constrained := [v.path for v in variables if v.constraint]:
            raise Unsplittable(f"{constrained[0]} has a constraint")
        bare = object.__new__(type(optimizer))  # A schedule need not have a configuration.
        vars(bare).update(vars(optimizer), _learning_rate=None)
        config = bare.get_config() | dict.fromkeys(["clipnorm", "global_clipnorm", "loss_scale_factor"])
        return cls(
            type(optimizer), config, optimizer.clipnorm, optimizer.global_clipnorm, optimizer is not outer
        )

    def copy(self, sizes: list[int], decayed: list[bool]) -> tuple[keras.Optimizer, list[keras.Variable]]:
        optimizer = self.kind(**self.config)
        variables = [keras.Variable("zeros", (size,), name=f"w{i}") for i, size in enumerate(sizes)]
        optimizer.exclude_from_weight_decay([v for v, on in zip(variables, decayed, strict=True) if not on])
        optimizer.build(variables)
        return optimizer, variables

    def kinds(self, count: int) -> list[tuple[int | None, str]]:
        """For each of the `state` of an optimizer over `count` variables: whose it is, and its kind."""
        return [_owner(v) for v in state(self.copy([1] * count, [True] * count)[0])]


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    return optimizer.inner_optimizer if type(optimizer) is keras.optimizers.LossScaleOptimizer else optimizer


def clips_by_norm(optimizer: keras.Optimizer) -> bool:
    return bool(unwrapped(optimizer).clipnorm or unwrapped(optimizer).global_clipnorm)


def state(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return [
        v for v in optimizer.variables if v is not optimizer._iterations and v is not optimizer._learning_rate
    ]


def _owner(variable: keras.Variable) -> tuple[int | None, str]:
    found = re.fullmatch(r"w(\d+)_(.+)", variable.name)
    return (int(found[1]), found[2]) if found else (None, "scalar")


@dataclass(frozen=True)
class _Piece:
    path: str
    start: int
    count: int
    weights: tf.Tensor
    gradients: tf.Tensor
    """Both views end in padding."""


class _Group:
    """Pieces that one call updates."""

    def __init__(self, pieces: list[_Piece], rule: Rule, decayed: dict[str, bool], fuse: bool) -> None:
        self.pieces, sizes = pieces, [len(piece.weights) for piece in pieces]
        optimizer, masters = rule.copy(sizes, [decayed[piece.path] for piece in pieces])
        self.variables: dict[tuple[int | None, str], keras.Variable] = {
            _owner(v): v for v in state(optimizer)
        }
        self.variables |= {(index, WEIGHTS): master for index, master in enumerate(masters)}
        gradients = [piece.gradients for piece in pieces]

        def compiled(function: Any) -> Any:
            return tf.function(function, jit_compile=fuse and sum(sizes) >= _WORTH_COMPILING, autograph=False)

        @compiled
        def update(gradients: Any, factors: tf.Tensor, rate: tf.Tensor, number: tf.Tensor) -> Any:
            optimizer._iterations.assign(number)
            optimizer.learning_rate = rate
            optimizer.apply([gradient * factors[i] for i, gradient in enumerate(gradients)])
            return [
                tf.cast(master, piece.weights.dtype) for master, piece in zip(masters, pieces, strict=True)
            ]

        def apply(*numbers: tf.Tensor) -> tf.Tensor:
            values = update(gradients, *numbers)
            return after([write(piece.weights, x) for piece, x in zip(pieces, values, strict=True)])

        squares = compiled(lambda parts: tf.stack([tf.reduce_sum(tf.square(x)) for x in parts]))
        self.apply, self.squares = tf.function(apply, autograph=False), lambda: squares(gradients)


class Update:
    def __init__(self, store: Store, world: World, rule: Rule, decayed: dict[str, bool], plan: Plan) -> None:
        """`decayed` lists the weights that are trained, and says whether weight decay applies to each."""
        self._store, self._world, self._rule = store, world, rule
        self.buckets = [b for b in store.buckets if any(slot.weight.path in decayed for slot in b.slots)]
        groups: list[list[_Piece]] = []
        for piece in (
            piece
            for bucket in self.buckets
            for piece in _own_pieces(bucket, plan.piece)
            if piece.path in decayed
        ):
            if not groups or sum(other.count for other in groups[-1]) + piece.count > plan.piece:
                groups.append([])
            groups[-1].append(piece)
        self._groups = [_Group(pieces, rule, decayed, plan.xla != "none") for pieces in groups]

    def _holding(self, key: Key) -> Iterator[tuple[int, int, keras.Variable]]:
        for group in self._groups:
            if not key[0]:
                yield 0, 1, group.variables[None, key[1]]
            for index, piece in enumerate(group.pieces):
                if piece.path == key[0]:
                    yield piece.start, piece.count, group.variables[index, key[1]]

    def load(self, key: Key, flat: np.ndarray) -> None:
        for start, count, variable in self._holding(key):
            values = np.array(variable.numpy())
            values.reshape(-1)[:count] = flat[start : start + count]
            variable.assign(values)

    def dump(self, key: Key) -> list[tuple[int, np.ndarray]]:
        return [(start, np.ravel(v.numpy())[:count]) for start, count, v in self._holding(key)]

    def apply(self, order: Order, sparse: Counter[str]) -> bool:
        """Returns False for a skipped step. `sparse` has this rank's part of some squared norms."""
        factors = self._factors(order.scale, sparse)
        for group in self._groups if factors is not None else []:
            own = np.array([factors.get(piece.path, 1) / order.scale for piece in group.pieces], np.float32)
            group.apply(own, np.float32(order.rate), np.int64(order.number))
        for bucket in self.buckets if factors is not None else []:
            self._world.all_gather(bucket.holders, bucket.weights, bucket.own_weights)
        self._store.clear()
        self._world.finish()
        return factors is not None

    def _factors(self, scale: float, sparse: Counter[str]) -> dict[str, float] | None:
        """What clipping multiplies each weight's gradient by."""
        rule, own, squares = self._rule, Counter[str](), dict[str, float]()
        if not (rule.normed or rule.scaled):
            return {}
        for group in self._groups:
            for piece, square in zip(group.pieces, group.squares().numpy().tolist(), strict=True):
                own.update({piece.path: square})
        for parts in zip(*self._world.share((own, sparse)), strict=True):
            paths = {path for part in parts for path in part}
            squares |= {path: sum(part[path] for part in parts) / scale**2 for path in paths}
        if rule.scaled and not math.isfinite(sum(squares.values())):
            return None
        if limit := rule.global_clipnorm:
            return dict.fromkeys(squares, limit / max(math.sqrt(sum(squares.values())), limit))
        limit = rule.clipnorm
        return (
            {path: limit / max(math.sqrt(square), limit) for path, square in squares.items()} if limit else {}
        )


def _own_pieces(bucket: Bucket, most: int) -> Iterator[_Piece]:
    for path, start, place in bucket.overlaps(bucket.first, bucket.share):
        for done in range(0, place.stop - place.start, most):
            first, count = bucket.first + place.start + done, min(most, place.stop - place.start - done)
            views = (view(flat, first, padded(count)) for flat in (bucket.weights, bucket.gradients))
            yield _Piece(path, start + done, count, *views)
