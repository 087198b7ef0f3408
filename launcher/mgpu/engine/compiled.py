"""XLA programs that are named after their content.

TensorFlow numbers a function by all that the process did before it, and its caches of compiled code go by
that name. With names that depend only on what a function computes, equal blocks compile once, and other ranks
and later launches find their programs on disk.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mgpu.compat.tensorflow import FunctionDef, register_function, require_xla

_NAMING_ATTRIBUTES = ("_class", "_gradient_op_type", "_user_specified_name")


class Compiled:
    """A function that XLA compiles for each shape, for use inside traced functions. Its results are flat.

    It is traced once, so later calls must fit the types and the known sizes of the first.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = tf.function(function, jit_compile=True, autograph=False)
        self._traced: Any = None

    def __call__(self, *inputs: tf.Tensor | tf.Variable) -> list[tf.Tensor]:
        if self._traced is None:
            specs = [x if isinstance(x, tf.Variable) else tf.TensorSpec(x.shape, x.dtype) for x in inputs]
            self._traced = self._function.get_concrete_function(*specs)
            library = self._traced.graph.as_graph_def().library.function
            self._name = _register(self._traced.function_def, {f.signature.name: f for f in library}, {})
        tensors = [x.handle if isinstance(x, tf.Variable) else x for x in inputs]
        outputs = tf.raw_ops.StatefulPartitionedCall(
            args=[*tensors, *self._traced.captured_inputs],
            Tout=[x.dtype for x in self._traced.outputs],
            f=tf.compat.v1.NameAttrList(name=self._name),
        )
        require_xla(outputs[0].op)
        for output, traced in zip(outputs, self._traced.outputs, strict=True):
            output.set_shape(traced.shape)
        return outputs


def compiled_if(wanted: bool, function: Callable[..., Any]) -> Callable[..., list[tf.Tensor]]:
    """`function` with flat results, under XLA or as it is."""
    return Compiled(function) if wanted else lambda *inputs: tf.nest.flatten(function(*inputs))


def _register(original: FunctionDef, library: dict[str, FunctionDef], known: dict[str, str]) -> str:
    """Gives the runtime a copy of the function, and of all that it calls. Returns the copy's name."""
    if original.signature.name in known:
        return known[original.signature.name]
    function = _with_numbered_nodes(original)
    for node in function.node_def:
        if node.op in library:
            node.op = _register(library[node.op], library, known)
        for value in node.attr.values():
            for callee in (value.func, *value.list.func):
                if callee.name in library:
                    callee.name = _register(library[callee.name], library, known)
    function.signature.name = ""
    name = f"mgpu_{hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:32]}"
    function.signature.name = known[original.signature.name] = name
    register_function(function)
    return name


def _with_numbered_nodes(original: FunctionDef) -> FunctionDef:
    """A copy without the names of layers and tensors."""
    function = FunctionDef()
    function.CopyFrom(original)
    signature = function.signature
    # Importing a graph leaves its placeholders behind, unused, and TensorFlow 2.19 refuses to compile them.
    for index in reversed([i for i, node in enumerate(function.node_def) if node.op == "Placeholder"]):
        del function.node_def[index]
    names: dict[str, str] = {}
    for named in (*signature.input_arg, *function.node_def):
        named.name = names.setdefault(named.name, f"node_{len(names)}")

    def renamed(reference: str) -> str:
        """A reference is `name`, `name:output:index`, or `^name` for a control input."""
        name, colon, output = reference.removeprefix("^").partition(":")
        control = "^" if reference.startswith("^") else ""
        return f"{control}{names[name]}{colon}{output}"

    for node in function.node_def:
        node.input[:] = [renamed(reference) for reference in node.input]
        node.ClearField("experimental_debug_info")
    for holder in (*function.node_def, *function.arg_attr.values()):
        for attribute in _NAMING_ATTRIBUTES:
            holder.attr.pop(attribute, None)
    function.ClearField("ret")
    for index, output in enumerate(signature.output_arg):
        source, output.name = original.ret[output.name], f"output_{index}"
        function.ret[output.name] = renamed(source)
    effects = sorted(names[node] for node in original.control_ret.values())
    function.ClearField("control_ret")
    function.control_ret.update({node: node for node in effects})
    signature.control_output[:] = effects
    return function
