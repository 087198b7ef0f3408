"""Splitting a step by rows only: every rank has all of its weights, and repeats its updates."""

import math
from collections import defaultdict
from collections.abc import Callable

import tensorflow as tf

from mgpu.engine.collectives import SUM
from mgpu.engine.subgraphs import EXTERNAL
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition.export import assignment, export, external, reading, token
from mgpu.frontends.keras.partition.graph import Node, Value
from mgpu.frontends.keras.partition.lowering import Step
from mgpu.frontends.keras.partition.split_step import HANDLE, Location, Partition, SplitStep, WholeCopies
from mgpu.frontends.keras.partition.update import after_gradients
from mgpu.run.checkpoints import WEIGHTS

MOST_JOINED = 1 << 22
"""Elements that are summed in one transfer, unless one tensor has more."""


def weights_of(step: Step) -> set[Value]:
    """The variables that the ranks hold. The script keeps counters, metrics, seeds and running statistics."""
    updated = after_gradients(step)

    def is_weight(x: Value) -> bool:
        if not x.shape.is_fully_defined() or x.dtype == tf.string:
            return False
        lasting = x not in step.written or step.written[x] in updated
        return step.variables[x].trainable or (lasting and x.shape.rank > 0)

    sources = {x for gradients in step.gradients for x in gradients}
    return {x for x in step.variables if x in sources or is_weight(x)}


def _joined(*parts: tf.Tensor) -> tf.Tensor:
    return tf.concat(parts, 0)


def _parted(flat: tf.Tensor, sizes: tuple[int, ...]) -> list[tf.Tensor]:
    return tf.split(flat, sizes)


def _join_sums(nodes: list[Node]) -> None:
    """Makes one transfer of the sums that do not wait for each other."""
    depths: dict[Node, int] = {}
    groups: dict[int, list[list[Node]]] = defaultdict(lambda: [[]])
    for node in nodes:
        before = max((depths[x.node] for x in node.inputs), default=0)
        depths[node] = before + 1 if node.type == EXTERNAL else before
        if node.type == EXTERNAL and node.attribute("token") == SUM.encode() and node.inputs[0].shape[0]:
            same_depth = groups[depths[node]]
            if sum(other.inputs[0].shape[0] for other in (*same_depth[-1], node)) > MOST_JOINED:
                same_depth.append([])
            same_depth[-1].append(node)
    for sums in (sums for same_depth in groups.values() for sums in same_depth if sums[1:]):
        flat = ir.apply(_joined, *(node.inputs[0] for node in sums))
        sizes = tuple(math.prod(node.inputs[0].shape) for node in sums)
        totals = ir.apply_all(_parted, *external(SUM, [flat], [flat]).outputs, sizes=sizes)
        for node, total in zip(sums, totals, strict=True):
            node.become_identity(total)


def on_whole_copies(
    step: Step, rows: set[Value], refuted: set[Value], path: Callable[[tf.Variable], str], xla: bool
) -> SplitStep:
    held = weights_of(step)
    handles = {x: ir.new_input(HANDLE) for x in step.variables if x in held}
    partition = Partition(step, rows, refuted, held, lambda x: reading(handles[x], x))
    split = partition.split
    writes = [
        assignment(handles[x], split.whole(y), [split.whole(x).node])
        for x, y in step.written.items()
        if x in held
    ]
    results = partition.collect()
    outputs = [*results.values(), token(writes)]
    nodes = ir.ordered(x.node for x in outputs)
    _join_sums(nodes)
    inputs = [
        node.outputs[0] for node in nodes if node.type == "Input" and node.outputs[0].dtype != tf.resource
    ]
    names = [x.node.origin.name for x in inputs]
    locations = [Location(step.variables[x], path(step.variables[x]), WEIGHTS) for x in handles]
    graph = export([[*handles.values()], inputs], [outputs])
    compiles = xla and not any(node.handles for node in nodes)
    work = WholeCopies(graph, [location.path for location in locations], names, [*results], compiles)
    return partition.finish(work, partition.fields(set(names)), [], locations)
