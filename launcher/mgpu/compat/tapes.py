"""Watching a gradient tape at work, and tracing through a `tf.function`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import backprop, execute, record
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import ops
from tensorflow.python.ops import op_selector

from mgpu.compat.patching import patched

UnliftableError = op_selector.UnliftableError
"""A variable's first value depends on the arguments of the function that creates it."""

Differentiate = Callable[[tf.Operation, Sequence[Any], Callable[[], Any], bool], Any]
"""Gets the forward operation, the gradients of its outputs, the call of its gradient function, and whether
that function is TensorFlow's own. Returns the gradients of the inputs."""

_FORWARD = "_mgpu_forward"


def operation_count(graph: tf.Graph) -> int:
    """In constant time."""
    return graph.num_operations()


@contextmanager
def gradient_calls(handle: Differentiate, trusted: Callable[[], bool]) -> Iterator[None]:
    """Passes each call of a gradient function by a tape through `handle`.

    A custom gradient counts as TensorFlow's own if `trusted()` held when it was recorded.
    """
    record_gradient, record_operation = execute.record_gradient, record.record_operation

    def record_with_operation(name: str, inputs: Any, attributes: Any, outputs: Any) -> None:
        if outputs and tf.is_symbolic_tensor(
            outputs[0]
        ):  # A tape itself keeps only the tensors that it needs.
            attributes = (*(attributes or ()), _FORWARD, outputs[0].op)
        record_gradient(name, inputs, attributes, outputs)

    def differentiate(name: str, attributes: Any, count: int, inputs: Any, outputs: Any, *rest: Any) -> Any:
        run = functools.partial(backprop._gradient_function, name, attributes, count, inputs, outputs, *rest)
        if not attributes or attributes[-2] != _FORWARD:
            return run()
        module = getattr(ops._gradient_registry.lookup(name), "__module__", "")
        return handle(attributes[-1], rest[0], run, module.startswith("tensorflow."))

    def record_custom(
        name: str, outputs: Any, inputs: Any, backward_function: Any, *more: Any, **options: Any
    ) -> None:
        if outputs and tf.is_symbolic_tensor(outputs[0]) and outputs[0].op.type == "IdentityN":
            forward, custom, linear = outputs[0].op, backward_function, trusted()

            def backward_function(*upstream: Any) -> Any:
                return handle(forward, upstream, lambda: custom(*upstream), linear)

        record_operation(name, outputs, inputs, backward_function, *more, **options)

    pywrap_tfe.TFE_Py_RegisterGradientFunction(differentiate)
    try:
        with (
            patched(execute, "record_gradient", record_with_operation),
            patched(record, "record_operation", record_custom),
        ):
            yield
    finally:
        pywrap_tfe.TFE_Py_RegisterGradientFunction(backprop._gradient_function)


def python_body(function: Function) -> Callable[..., Any]:
    """What tracing a `tf.function` runs."""
    if not function._autograph:
        return function.python_function
    status = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function.python_function, status, user_requested=True)


def inlined_functions() -> AbstractContextManager[None]:
    """While a graph is traced, each `tf.function` but mgpu's adds its operations in place of a call."""
    call = Function.__call__

    def inline(function: Function, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() or getattr(function.python_function, "__module__", "").startswith("mgpu."):
            return call(function, *args, **kwargs)
        for index, (argument, spec) in enumerate(zip(args, function.input_signature or (), strict=False)):
            if isinstance(spec, tf.TensorSpec):
                args = (*args[:index], tf.convert_to_tensor(argument, spec.dtype), *args[index + 1 :])
        return python_body(function)(*args, **kwargs)

    return patched(Function, "__call__", inline)


def is_compiled(function: Function) -> bool:
    return bool(function._jit_compile)


def intercept_functions(handle: Callable[..., Any]) -> None:
    """From now on, `handle(function, stock, *args, **kwargs)` makes each eager call of a `tf.function`."""
    call = Function.__call__

    def intercepted(function: Function, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or tf.config.functions_run_eagerly() or record.could_possibly_record():
            return call(function, *args, **kwargs)
        return handle(function, functools.partial(call, function), *args, **kwargs)

    Function.__call__ = intercepted


def initialize_despite_failed_traces() -> None:
    """From now on, the variables that a trace has created get their values even if it is broken off.

    TensorFlow initializes them only after a whole trace, and the script's next trace would not create them
    again.
    """
    trace = Function._initialize

    def trace_or_initialize(
        function: Function, args: Any, kwds: Any, add_initializers_to: Any = None
    ) -> None:
        try:
            trace(function, args, kwds, add_initializers_to)
        except BaseException:
            function._initialize_uninitialized_variables(add_initializers_to)
            raise

    Function._initialize = trace_or_initialize
