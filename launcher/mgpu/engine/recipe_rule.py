"""A recipe's update: clipping by the global norm, then Adam, SGD or Nesterov's momentum."""

import functools
import math

import numpy as np
import tensorflow as tf

from mgpu.comm.buffers import after, write
from mgpu.comm.world import World
from mgpu.engine import transfers
from mgpu.engine.compiled import compiled_if
from mgpu.engine.fast_call import FastCall
from mgpu.engine.layout import Plan
from mgpu.engine.optimizer import Optimizer, Piece
from mgpu.engine.passes import zero
from mgpu.recipe.settings import Train
from mgpu.run.checkpoints import WEIGHTS

_BETA1, _BETA2, _EPSILON, _MOMENTUM = 0.9, 0.999, 1e-8, 0.9


def _update(
    weights: tf.Tensor, gradient: tf.Tensor, state: dict[str, tf.Variable], factors: tf.Tensor
) -> tf.Tensor:
    """`factors` are those of `_factors`. A step that is not taken adds nothing, and lets nothing decay."""
    scale, rate, taken = tf.unstack(factors, 3)
    step = tf.math.multiply_no_nan(gradient, scale)

    def decayed(kind: str, decay: float) -> tf.Tensor:
        return tf.where(taken > 0, decay, 1.0) * state[kind]

    if "adam_m" in state:
        m = state["adam_m"].assign(decayed("adam_m", _BETA1) + (1 - _BETA1) * step)
        v = state["adam_v"].assign(decayed("adam_v", _BETA2) + (1 - _BETA2) * step * step)
        step = m / (tf.sqrt(v) + _EPSILON)
    if "momentum" in state:
        step += _MOMENTUM * state["momentum"].assign(decayed("momentum", _MOMENTUM) + step)
    if WEIGHTS in state:
        return tf.cast(state[WEIGHTS].assign_sub(rate * step), weights.dtype)
    return weights - rate * step


def _squares(gradient: tf.Tensor) -> tf.Tensor:
    """In float64: a deep model's first gradients can pass 1e19, whose square overflows float32."""
    return tf.reduce_sum(tf.square(tf.cast(gradient, tf.float64)))


def _factors(train: Train, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """From all ranks' `RecipeRule.totals`, the loss and the norm, and the factors of the update.

    Those are what the gradient is multiplied by, the rate, and whether the step is taken, which it is if the
    loss and the norm are finite.
    """
    losses, squares, loss_scales, rates = tf.unstack(tf.reshape(totals, [-1, 4]), axis=1)
    loss, norm = tf.reduce_sum(losses), tf.sqrt(tf.reduce_sum(squares)) / loss_scales[0]
    scale, zero = 1 / loss_scales[0], tf.zeros([], tf.float64)
    if train.clip_norm:
        scale *= train.clip_norm / tf.maximum(norm, train.clip_norm)
    if train.grad_norm_clip_to_zero:
        scale = tf.where(norm < train.grad_norm_clip_to_zero, scale, zero)
    factors = tf.where(tf.math.is_finite(loss + norm), tf.stack([scale, rates[0], zero + 1]), zero)
    return tf.stack([loss, norm]), tf.cast(factors, tf.float32)


def _updater(kinds: tuple[str, ...], fused: bool) -> FastCall:
    """Serves all pieces that have these kinds of state."""

    def updated(
        weights: tf.Tensor, gradient: tf.Tensor, factors: tf.Tensor, *state: tf.Variable
    ) -> tf.Tensor:
        return _update(weights, gradient, dict(zip(kinds, state, strict=True)), factors)

    program = compiled_if(fused, updated)
    return FastCall(lambda weights, *others: after([write(weights, *program(weights, *others))]))


def _summer(count: int, fused: bool) -> FastCall:
    """Adds the squares of `count` gradients to a total."""
    return FastCall(compiled_if(fused, lambda total, *parts: sum(map(_squares, parts), total)))


class RecipeRule:
    """Updates an optimizer's pieces without a word from the host, so that the update can be replayed."""

    def __init__(self, train: Train, optimizer: Optimizer, world: World, plan: Plan) -> None:
        self._name, self._world, self._optimizer = train.optimizer, world, optimizer
        self._updater, self._summer = functools.cache(_updater), functools.cache(_summer)
        pieces = optimizer.pieces
        self._summed_together = [pieces] if plan.xla == "blocks" and pieces else [[piece] for piece in pieces]
        self._join = FastCall(lambda loss, squares, controls: tf.concat([[loss, squares], controls], 0))
        self._factors = FastCall(compiled_if(plan.xla == "blocks", functools.partial(_factors, train)))

    def controls(self, loss_scale: float, rate: float, number: int) -> np.ndarray:
        """What the host decides of update `number`, which counts from 1."""
        if self._name == "adam":
            rate *= math.sqrt(1 - _BETA2**number) / (1 - _BETA1**number)
        return np.array([loss_scale, rate], np.float64)

    def totals(self, loss: tf.Tensor, controls: tf.Tensor) -> tf.Tensor:
        """This rank's share of the loss and of the gradient's squared norm, followed by the `controls`."""
        squares = zero()
        for pieces in self._summed_together:
            summer = self._summer(len(pieces), pieces[0].fused)
            (squares,) = summer(squares, *(piece.gradients for piece in pieces))
        return self._join(loss, squares, controls)[0]

    def apply(self, totals: tf.Tensor) -> tf.Tensor:
        """Clips, and updates if the step is finite. Returns the summed loss and the gradient's norm."""
        outcome, factors = self._factors(transfers.all_gather(self._world, self._optimizer.everyone, totals))

        def step(piece: Piece) -> None:
            variables = piece.state.variables
            update = self._updater(tuple(variables), piece.fused)
            with piece.state.on_device(reads=variables, writes=variables):
                update(piece.weights, piece.gradients, factors, *variables.values())

        self._optimizer.update(step)
        return outcome
