"""A step as the partitioner leaves it: a graph for the script's process, and work for the ranks."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from mgpu.compat.variables import handle_of
from mgpu.engine.collectives import Combination
from mgpu.engine.graph_chain import GraphChain
from mgpu.engine.subgraphs import SerializedGraph
from mgpu.engine.traced_rule import TracedUpdate
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition.duality import StepFacts
from mgpu.frontends.keras.partition.export import assignment, export, external, reading, token
from mgpu.frontends.keras.partition.facts import PerRow
from mgpu.frontends.keras.partition.graph import Node, Value
from mgpu.frontends.keras.partition.lowering import Slices, Step
from mgpu.frontends.keras.partition.placement import Placement
from mgpu.frontends.keras.partition.results import Collector
from mgpu.frontends.keras.partition.rows import RowSplit
from mgpu.frontends.keras.partition.update import after_gradients

HANDLE = tf.TensorSpec([], tf.resource)
_PRODUCT = re.compile(r"MatMul|Einsum|Conv[23]D|DepthwiseConv")


@dataclass(frozen=True)
class Field:
    """A value that the script's process computes for the ranks."""

    name: str
    source: Value
    by_rows: bool
    """Each part of the batch gets only its own rows."""
    assumed: bool = False
    """That it has a row for each example must be checked."""
    gradient: bool = False
    """A part without rows gets zeros."""


@dataclass(frozen=True)
class Location:
    """Where the ranks hold a variable: as a kind of state of the weight with this path."""

    variable: tf.Variable
    path: str
    kind: str
    transposed: bool = False
    rank: int | None = None
    """The only rank that holds it, if it is a replica's own."""


@dataclass(frozen=True)
class WholeCopies:
    """Work in which each rank has all variables. The graph takes their handles, and then the named fields."""

    graph: SerializedGraph
    variables: list[str]
    fields: list[str]
    results: list[str]
    xla: bool


@dataclass(frozen=True)
class Replicas:
    """Work in which each rank has a graph and variables of its own."""

    parts: list[WholeCopies]


@dataclass(frozen=True)
class EngineWork:
    """Work for the engine. The update takes the `results` of all ranks, and then what the script supplies."""

    chain: GraphChain
    update: TracedUpdate | None
    results: dict[str, Combination]
    stage_of: dict[str, int] | None = None
    """For a chain that reads the weights of another, whose plan decides where its links run."""


@dataclass(eq=False)
class SplitStep:
    """The script's graph has one external node, which sends the `fields` and the update's supplies, and gets
    the `results` and then the update's outputs."""

    script_graph: SerializedGraph
    handles: list[tf.Tensor]
    """What that graph and the `callbacks` take first: the script's own variables and tables."""
    callbacks: list[SerializedGraph]
    fields: list[Field]
    results: dict[str, Combination]
    work: WholeCopies | Replicas | EngineWork
    held: list[Location]
    changed: set[int]
    """The ids of the handles of all variables that it writes."""
    gathered: str
    """Tells the user of the first operation that needs the whole batch on every rank, if there is one."""
    repeatable: bool


class ScriptSide:
    """Builds the graphs that the script's process runs, before and after the ranks."""

    def __init__(self, step: Step, placement: Placement) -> None:
        self.step, self.placement = step, placement
        own = [x for x in step.variables if x not in placement.held]
        self._handles = {x: ir.new_input(HANDLE) for x in own} | {x: x for x in step.resources}

    def given(self, x: Value) -> Value | None:
        """An input of the step that this process has: the batch, a table, or a variable that it keeps."""
        if x in self._handles:
            return x if x in self.step.resources else reading(self._handles[x], x)
        return x if x.node.type == "Input" and x not in self.placement.held else None

    def follow_up(
        self, value: Callable[[Value], Value], copy: Callable[[Node], Node], callbacks: Sequence[Node]
    ) -> None:
        """Builds the step's outputs, its new values for this process's variables, and its effects.

        `value` and `copy` give this process's form of the step's values and nodes. The ranks call back for
        the `callbacks`, which must not run once more.
        """
        step, placement = self.step, self.placement
        self._outputs = [value(x) for x in step.outputs]
        self._changes = {x: (value(x), value(y)) for x, y in step.written.items() if x not in placement.held}
        self._effects = {node: copy(node) for node in placement.effects if node not in callbacks}

    def script_graph(self, sent: list[Value], received: list[Value]) -> SerializedGraph:
        """The inputs that are `received` become the outputs of its external node."""
        early = [
            copy for n, copy in self._effects.items() if self.placement.from_weights.isdisjoint(n.inputs)
        ]
        ranks = external("ranks", [*sent, token(early)], [*received, tf.TensorSpec([], tf.bool)])
        for index, x in enumerate(received):
            x.node, x.index, ranks.outputs[index] = ranks, index, x
        # A variable changes only once the ranks have succeeded, and after its old value has been read.
        last = [ranks, *self._effects.values()]
        for x, (before, after) in self._changes.items():
            last.append(assignment(self._handles[x], after, [ranks, before.node]))
        inputs = [[*self._handles.values()], self.step.batch]
        return export(inputs, [[*self._outputs, ranks.outputs[-1], token(last)]])

    def handles(self) -> list[tf.Tensor]:
        step = self.step
        return [
            step.resources[x] if x in step.resources else handle_of(step.variables[x]) for x in self._handles
        ]

    def callback_graph(self, node: Node) -> SerializedGraph:
        inputs = [x if x.dtype == tf.resource else ir.new_input(x) for x in node.inputs]
        arrays = [x for x in inputs if x.dtype != tf.resource]
        return export([[*self._handles.values()], arrays], [ir.copy_node(node, inputs).outputs])


class Partition(ScriptSide):
    """What all ways to divide a step by its rows have in common."""

    def __init__(
        self,
        step: Step,
        rows: set[Value],
        refuted: set[Value],
        held: set[Value],
        weight: Callable[[Value], Value],
    ) -> None:
        """`rows` and `refuted` are as for `StepFacts`, and `weight` as for `RowSplit`."""
        super().__init__(step, Placement(step, held))
        self.split = RowSplit(StepFacts(step, self.placement, rows, refuted), self.placement, weight)
        self.from_update: dict[Value, Value] = {}
        """For each input of the script's graph that the update gives: the step's value."""

    def collect(self, in_update: Callable[[Value], Value | None] = lambda x: None) -> dict[str, Value]:
        """Builds what the script's process computes after the ranks. Returns the results that it needs.

        `in_update` gives the update's value for one that only the update has.
        """
        step, split, placement = self.step, self.split, self.placement

        def given(x: Value) -> Value | None:
            if x.node.type == "Input":
                return self.given(x)
            if (x.node in split.callbacks or x.node not in placement.script_only) and (found := in_update(x)):
                self.from_update[value := ir.new_input(x)] = found
                return value
            return None

        known = -1
        while known < len(split.callbacks):  # Building it may add callbacks.
            known = len(split.callbacks)
            self.from_update.clear()
            self._collector = collector = Collector(step, split, placement, given)
            self.follow_up(collector.whole, collector.copy, split.callbacks)
        return {f"result {i}": value for i, (value, _) in enumerate(collector.results.values())}

    def fields(self, names: set[str]) -> list[Field]:
        found = [(x.node.origin.name, *source) for x, source in self.split.fields.items()]
        assumed = self.split.facts.dealt
        return [
            Field(name, x, by_rows, by_rows and x in assumed) for name, x, by_rows in found if name in names
        ]

    def finish(
        self, work: WholeCopies | EngineWork, fields: list[Field], supplied: list[Value], held: list[Location]
    ) -> SplitStep:
        step, collector = self.step, self._collector
        sent = [collector.whole(x) for x in (*(field.source for field in fields), *supplied)]
        return SplitStep(
            script_graph=self.script_graph(sent, [*collector.results, *self.from_update]),
            handles=self.handles(),
            callbacks=[*map(self.callback_graph, self.split.callbacks)],
            fields=fields,
            results={f"result {i}": how for i, (_, how) in enumerate(collector.results.values())},
            work=work,
            held=held,
            changed={id(handle_of(step.variables[x])) for x in step.written},
            gathered=self._gathered(),
            repeatable=self.placement.repeatable,
        )

    def _repeated(self) -> list[Node]:
        """The nodes that each rank runs on whole values, other than the update's."""
        facts, later = self.split.facts, after_gradients(self.step)
        # The rows of a sparse gradient are always gathered, so joining those of two lookups loses nothing.
        sparse = [d for tape in self.step.gradients for d in tape.values() if isinstance(d, Slices)]
        later.update(d.values for d in sparse)
        return [
            node
            for node in self.step.nodes
            if node not in facts.operands
            and not self.split.wholes.keys().isdisjoint(node.outputs)
            and not self.placement.from_weights.isdisjoint(node.outputs)
            and later.isdisjoint(node.outputs)
        ]

    def _gathered(self) -> str:
        repeated, fact = self._repeated(), self.split.facts.fact
        first = next(
            (node for node in repeated if any(isinstance(fact(x), PerRow) for x in node.inputs)), None
        )
        if first is None:
            return ""
        products = [
            node
            for node in self.step.nodes
            if _PRODUCT.search(node.type) and not self.placement.from_batch.isdisjoint(node.inputs)
        ]
        count = len(set(products).intersection(repeated))
        more = (
            f", with {count} of the step's {len(products)} matrix products and convolutions" if count else ""
        )
        return (
            f"the {first.type} {first.origin.name} needs the whole batch, so every device computes it{more}"
        )
