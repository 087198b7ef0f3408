"""Which values the script's own process can compute, and which operations only it can run."""

import tensorflow as tf

from mgpu.compat.graphs import FUNCTION_ATTRIBUTES, called_graphs
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition import noise
from mgpu.frontends.keras.partition.graph import Node, Value
from mgpu.frontends.keras.partition.lowering import Step

_HARMLESS = ("Empty", "CheckNumerics")
"""TensorFlow calls these stateful, but every process gets the same from them."""
_READ_ONLY = ("Assert", "LookupTableFindV2", "LookupTableSizeV2")


def traced_operation(node: Node) -> tf.Operation | None:
    return next((x.traced.op for x in node.outputs if x.traced is not None), None)


def _needs_the_script(op: tf.Operation) -> bool:
    """For an operation inside a function, which is otherwise left to the ranks."""
    if op.type in FUNCTION_ATTRIBUTES:
        return any(
            _needs_the_script(inner) for graph in called_graphs(op) for inner in graph.get_operations()
        )
    varies = "seed2" in op.node_def.attr or "PyFunc" in op.type or op.type.startswith(("Print", "Timestamp"))
    return varies or not hasattr(tf.raw_ops, op.type)


class Placement:
    """Divides a step's nodes by what they depend on, given the variables that the ranks hold."""

    def __init__(self, step: Step, held: set[Value]) -> None:
        self.held = held
        self.from_weights = ir.descendants(step.nodes, held)
        """The script's process can compute all other values by itself."""
        self.from_batch = ir.descendants(step.nodes, step.batch)
        stateful = set(step.stateful)
        self.script_only = {node for node in step.nodes if self._is_script_only(node, node in stateful)}
        self.effects = [n for n in step.stateful if n in self.script_only or n.type == "Assert"]
        """These run whether or not anything reads them."""
        self.script_only.update(self.effects)

    @staticmethod
    def _is_script_only(node: Node, stateful: bool) -> bool:
        """Text, tables, Python, loaded kernels, and random numbers that would differ from rank to rank."""
        if node.type == "Input" or noise.is_draw(node):
            return False
        if any(x.dtype in (tf.string, tf.resource) for x in node.inputs):
            return True
        if node.type in FUNCTION_ATTRIBUTES:
            op = traced_operation(node)
            return op is None or _needs_the_script(op)
        if stateful:
            return node.type not in _HARMLESS and not node.handles
        draws = "Random" in node.type or "Multinomial" in node.type or "TruncatedNormal" in node.type
        texts = any(x.dtype == tf.string for x in node.outputs)
        return draws or texts or "PyFunc" in node.type or not hasattr(tf.raw_ops, node.type)

    @property
    def repeatable(self) -> bool:
        """Whether running the step once more changes nothing but variables."""
        return all(node.type in _READ_ONLY for node in self.effects)
