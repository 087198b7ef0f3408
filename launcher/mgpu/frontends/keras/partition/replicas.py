"""Splitting a step that a strategy has traced for several replicas: each rank takes one replica's part.

A value belongs to the replica whose variables it comes from. Where the values of several meet, the ranks sum
or exchange them, and the result belongs to all.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import tensorflow as tf

from mgpu.compat.graphs import FUNCTION_ATTRIBUTES
from mgpu.compat.strategies import replica_of
from mgpu.compat.variables import handle_of
from mgpu.engine.collectives import CALLBACK, EXCHANGE, SUM, Combination
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition.copies import MOST_JOINED, weights_of
from mgpu.frontends.keras.partition.export import assignment, export, external, reading, token
from mgpu.frontends.keras.partition.graph import Node, Value
from mgpu.frontends.keras.partition.lowering import Step
from mgpu.frontends.keras.partition.placement import Placement
from mgpu.frontends.keras.partition.split_step import (
    HANDLE,
    Field,
    Location,
    Replicas,
    ScriptSide,
    SplitStep,
    WholeCopies,
)
from mgpu.run.checkpoints import WEIGHTS


def has_replicas(step: Step) -> bool:
    return any(map(replica_of, step.variables.values()))


def _joined(*parts: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.reshape(x, [-1]) for x in parts], 0)


def _parted(flat: tf.Tensor, shapes: tuple[tuple[int, ...], ...]) -> list[tf.Tensor]:
    parts = tf.split(flat, [math.prod(shape) for shape in shapes])
    return [tf.reshape(x, shape) for x, shape in zip(parts, shapes, strict=True)]


class Ownership:
    """Which replica has each value of a step, and where the values of several meet."""

    def __init__(self, step: Step, held: set[Value], count: int) -> None:
        self._count = count
        self.owners = {x: owner for x in held if (owner := replica_of(step.variables[x])) is not None}
        """A value without an owner is the same on every rank that computes it."""
        self.meetings: dict[Node, int] = {}
        """For each node that has inputs of several owners: how many such nodes lead up to it."""
        self._depths: dict[Node, int] = {}
        for node in step.nodes:
            self._follow(node)
        self.writes = {x: self._for_owner_of(x, y) for x, y in step.written.items() if x in held}

    def _follow(self, node: Node, meets: bool = False) -> None:
        owners = {self.owners[x] for x in node.inputs if x in self.owners}
        depth = max((self._depths[x.node] for x in node.inputs), default=0)
        if meets or len(owners) > 1:
            self.meetings[node], depth = depth, depth + 1
        elif owners:
            self.owners.update(dict.fromkeys(node.outputs, owners.pop()))
        self._depths[node] = depth

    def _for_owner_of(self, variable: Value, value: Value) -> Value:
        if self.owners.get(value) in (None, self.owners.get(variable)):
            return value
        shared = ir.apply(tf.identity, value)
        for node in ir.ordered([shared.node], [value]):
            self._follow(node, meets=value in node.inputs)
        return shared

    def is_sum(self, node: Node) -> bool:
        """Whether it adds one tensor of each replica, as the transports can."""
        (result, *_), owners = node.outputs, [self.owners.get(x) for x in node.inputs]
        plain = node.type == "AddN" and result.dtype == tf.float32 and result.shape.is_fully_defined()
        return plain and owners == [*range(self._count)]

    def transfers(self, needed: set[Node]) -> list[list[Node]]:
        """The `needed` meetings in an order that all ranks can follow. Each group is one transfer."""
        groups: dict[tuple[int, bool], list[list[Node]]] = defaultdict(lambda: [[]])
        for node in (node for node in self.meetings if node in needed):
            alike = groups[self.meetings[node], self.is_sum(node)]
            sizes = (other.outputs[0].shape.num_elements() for other in (*alike[-1], node))
            if alike[-1] and self.is_sum(node) and sum(sizes) > MOST_JOINED:
                alike.append([])
            alike[-1].append(node)
        return [group for key in sorted(groups) for group in groups[key]]


class _Rank:
    """Builds the graph of one rank."""

    def __init__(self, partition: "_ByReplica", rank: int) -> None:
        self._partition, self._ownership, self._rank = partition, partition.ownership, rank
        held = [x for x in partition.held if self._ownership.owners.get(x) in (None, rank)]
        self.handles = {x: ir.new_input(HANDLE) for x in held}
        self._values = {x: reading(handle, x) for x, handle in self.handles.items()}
        self.fields: dict[str, Value] = {}
        self._received = token([])
        """Each transfer takes this last, and so waits for the one before it."""

    def value(self, x: Value) -> Value:
        partition, node = self._partition, x.node
        if x in self._values:
            return self._values[x]
        if partition.is_field(x):
            name = partition.fields.setdefault(x, f"field {len(partition.fields)}")
            self._values[x] = self.fields[name] = ir.new_input(x, name)
        elif node in partition.placement.script_only:
            inputs = [self.value(y) for y in node.inputs if y.dtype != tf.resource]
            if node not in partition.callbacks:
                partition.callbacks.append(node)
            call = external(f"{CALLBACK} {partition.callbacks.index(node)}", inputs, node.outputs)
            self._values.update(zip(node.outputs, call.outputs, strict=True))
        else:
            copy = ir.copy_node(node, [self.value(y) for y in node.inputs])
            self._values.update(zip(node.outputs, copy.outputs, strict=True))
        return self._values[x]

    def _collective(self, kind: str, own: Sequence[Value], results: Sequence[Value]) -> list[Value]:
        outputs = external(kind, [*own, self._received], results).outputs
        self._received = outputs[0]
        return outputs

    def transfer(self, meetings: list[Node]) -> None:
        owners = self._ownership.owners
        if self._ownership.is_sum(meetings[0]):
            flat = ir.apply(_joined, *(self.value(node.inputs[self._rank]) for node in meetings))
            shapes = tuple(tuple(node.outputs[0].shape) for node in meetings)
            sums = ir.apply_all(_parted, *self._collective(SUM, [flat], [flat]), shapes=shapes)
            self._values.update((node.outputs[0], x) for node, x in zip(meetings, sums, strict=True))
            return
        inputs = dict.fromkeys(x for node in meetings for x in node.inputs if x in owners)
        sent = sorted(inputs, key=owners.__getitem__)
        own = [self.value(x) for x in sent if owners[x] == self._rank]
        for x, received in zip(sent, self._collective(EXCHANGE, own, sent), strict=True):
            self._values.setdefault(x, received)

    def work(self, results: dict[str, Value], paths: dict[Value, str], xla: bool) -> WholeCopies:
        writes = [
            assignment(self.handles[x], self.value(y), [self.value(x).node])
            for x, y in self._ownership.writes.items()
            if x in self.handles
        ]
        own = {name: x for name, x in results.items() if self._ownership.owners.get(x, 0) == self._rank}
        outputs = [*map(self.value, own.values()), token(writes), self._received]
        graph = export([[*self.handles.values()], [*self.fields.values()]], [outputs])
        compiles = xla and not any(node.handles for node in ir.ordered(x.node for x in outputs))
        return WholeCopies(graph, [paths[x] for x in self.handles], [*self.fields], [*own], compiles)


class _ByReplica(ScriptSide):
    """Divides a step among the script's process and one rank for each replica."""

    def __init__(self, step: Step, count: int) -> None:
        weights = weights_of(step)
        self.held = [x for x in step.variables if x in weights]
        super().__init__(step, Placement(step, weights))
        self.ownership = Ownership(step, weights, count)
        self.fields: dict[Value, str] = {}
        self.callbacks: list[Node] = []
        self.results: dict[Value, Value] = {}
        """For each input of the script's graph: the step's value that a rank gives for it."""
        self.needed = set(ir.ordered(x.node for x in self.ownership.writes.values()))
        """The nodes that the updates depend on."""
        self._in_script: set[Node] = set()
        for node in step.nodes:
            if self._stays_in_script(node):
                self._in_script.add(node)
        self._values: dict[Value, Value] = {}
        self._copies: dict[Node, Node] = {}

    def _stays_in_script(self, node: Node) -> bool:
        from_weights = self.placement.from_weights
        from_script = [x for x in node.inputs if x.node in self._in_script]
        if from_weights.isdisjoint([*node.inputs, *node.outputs]):
            return node in self.placement.script_only or any(x.dtype == tf.variant for x in from_script)
        return node not in self.needed and (
            node in self.placement.script_only
            or node in self.ownership.meetings
            or not from_weights.isdisjoint(from_script)
        )

    def is_field(self, x: Value) -> bool:
        return x.node.type == "Input" or x.node in self._in_script

    def in_script(self, x: Value) -> Value:
        if x not in self._values:
            if x in self.placement.from_weights and x.node not in self._in_script:
                self.results[value := ir.new_input(x)] = x
            else:
                value = self.given(x) or self.copy_in_script(x.node).outputs[x.index]
            self._values[x] = value
        return self._values[x]

    def copy_in_script(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = ir.copy_node(node, [self.in_script(x) for x in node.inputs])
        return self._copies[node]


def by_replica(step: Step, count: int, path: Callable[[tf.Variable], str], xla: bool) -> SplitStep:
    partition = _ByReplica(step, count)
    ownership, placement = partition.ownership, partition.placement
    on_ranks = [node for node in placement.effects if node in partition.needed]
    partition.follow_up(
        partition.in_script,
        partition.copy_in_script,
        [node for node in on_ranks if not placement.from_weights.isdisjoint(node.inputs)],
    )
    results = {f"result {index}": x for index, x in enumerate(partition.results.values())}
    paths = {x: path(step.variables[x]) for x in partition.held}
    ranks = [_Rank(partition, rank) for rank in range(count)]
    for meetings in ownership.transfers(partition.needed):
        for rank in ranks:
            rank.transfer(meetings)
    work = Replicas([rank.work(results, paths, xla) for rank in ranks])
    fields = [Field(name, x, by_rows=False) for x, name in partition.fields.items()]
    graph = partition.script_graph([partition.in_script(x) for x in partition.fields], [*partition.results])
    joint = next((node for node in ownership.meetings if node.type in FUNCTION_ATTRIBUTES), None)
    return SplitStep(
        script_graph=graph,
        handles=partition.handles(),
        callbacks=[*map(partition.callback_graph, partition.callbacks)],
        fields=fields,
        results=dict.fromkeys(results, Combination("Whole")),
        work=work,
        held=[Location(step.variables[x], paths[x], WEIGHTS, rank=ownership.owners.get(x)) for x in paths],
        changed={id(handle_of(step.variables[x])) for x in step.written},
        gathered=f"the {joint.type} {joint.origin.name} holds all replicas, so every device computes them all"
        if joint
        else "",
        repeatable=placement.repeatable,
    )
