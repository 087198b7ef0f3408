"""What mgpu needs from below TensorFlow's public interface."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context, execute


def optimization_barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """The same tensors. XLA neither fuses nor moves work across them."""
    return list(xla.optimization_barrier(*tensors))


def discarded_graph() -> AbstractContextManager[tf.Graph]:
    """Operations that are made inside it are traced, and never run."""
    return tf.__internal__.FuncGraph("discarded").as_default()


def register_function(function: FunctionDef) -> None:
    """Gives the runtime the function, unless it has one of that name."""
    if not context.context().has_function(function.signature.name):
        context.context().add_function_def(function)


def call_function(name: str, inputs: Sequence[tf.Tensor], outputs: int) -> list[tf.Tensor]:
    """Runs a function that the runtime knows, without checking its inputs."""
    return context.context().call_function(name, inputs, outputs) or []


def run_op(name: bytes, inputs: Sequence[tf.Tensor], attributes: tuple[Any, ...]) -> None:
    """Runs an op that has no Python wrapper and no outputs. Its attributes' names and values alternate."""
    execute.execute(name, 0, inputs, attributes, context.context())


def require_xla(call: tf.Operation) -> None:
    """Makes XLA compile the function that `call` calls."""
    call._set_attr("_XlaMustCompile", AttrValue(b=True))
