"""Reading TensorFlow's traced graphs, and the functions that they call."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import control_flow_util_v2

ANONYMOUS_VARIABLE = context.anonymous_name()
"""With this name, each run of a `VarHandleOp` makes a new variable, which lasts as long as its handle."""

FUNCTION_ATTRIBUTES = {
    "PartitionedCall": ("f",),
    "StatefulPartitionedCall": ("f",),
    "If": ("then_branch", "else_branch"),
    "StatelessIf": ("then_branch", "else_branch"),
    "While": ("body", "cond"),
    "StatelessWhile": ("body", "cond"),
}


def attribute_value(attribute: tf.compat.v1.AttrValue) -> Any:
    """A number, flag or text, or a list of whole numbers."""
    kind = attribute.WhichOneof("value")
    return list(attribute.list.i) if kind == "list" else getattr(attribute, kind)


def is_stateful(op: tf.Operation) -> bool:
    return op._is_stateful


def written_resources(op: tf.Operation) -> set[str]:
    """The names of the inputs that are handles of something that it may change."""
    return {x.name for x in auto_control_deps_utils.get_read_write_resource_inputs(op)[1]}


def called_graphs(op: tf.Operation) -> list[tf.Graph]:
    """Those of a call, of a conditional's branches, or of a loop's body and condition."""
    if hasattr(op, "_mgpu_graphs"):
        return op._mgpu_graphs
    graphs = op._mgpu_graphs = []
    for attribute in FUNCTION_ATTRIBUTES.get(op.type, ()):
        name = op.get_attr(attribute).name
        graph = getattr(op.graph._get_function(name), "graph", None)
        if graph is None:  # The function has been imported.
            arguments = op.inputs[1:] if op.type.endswith("If") else op.inputs
            graph = control_flow_util_v2.get_func_graph(op, [x.shape for x in arguments], name)
        graphs.append(graph)
    return graphs


def called_functions(nodes: Iterable[tf.compat.v1.NodeDef]) -> list[FunctionDef]:
    """The definitions of all functions that these nodes call, directly or not."""
    found: dict[str, FunctionDef] = {}
    pending = list(nodes)
    while pending:
        for value in pending.pop().attr.values():
            for name in (function.name for function in (value.func, *value.list.func)):
                if name and name not in found:
                    found[name] = context.context().get_function_def(name)
                    pending += found[name].node_def
    return list(found.values())
