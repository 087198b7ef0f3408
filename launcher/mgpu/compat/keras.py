"""What mgpu needs from below Keras's public interface."""

import keras
from keras.src.backend.common.stateless_scope import get_stateless_scope


def stateless_scope() -> keras.StatelessScope:
    """The innermost one that is open."""
    return get_stateless_scope()


def autocasts(weight: keras.Variable) -> bool:
    """Whether a layer reads the weight in its compute precision."""
    return weight._autocast


def pending_initializer(weight: keras.Variable) -> keras.Initializer:
    """Keras keeps it only while the variable has no storage."""
    return weight._initializer


def leave_out_xla_by_default() -> None:
    """Makes `jit_compile="auto"` mean no."""
    keras.Model._resolve_auto_jit_compile = lambda _: False
