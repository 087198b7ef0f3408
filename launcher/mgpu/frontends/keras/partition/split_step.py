"""A step as the partitioner leaves it: a graph for the script's process, and work for the ranks."""

from collections.abc import Callable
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


@dataclass(frozen=True)
class WholeCopies:
    """Work in which each rank has all variables. The graph takes their handles, and then the named fields."""

    graph: SerializedGraph
    variables: list[str]
    fields: list[str]
    results: list[str]
    xla: bool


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
    work: WholeCopies | EngineWork
    held: list[Location]
    changed: set[int]
    """The ids of the handles of all variables that it writes."""
    gathered: list[str]
    """The operations that need the whole batch on every rank."""
    repeatable: bool


class Partition:
    """What all ways to divide a step have in common."""

    def __init__(
        self,
        step: Step,
        rows: set[Value],
        refuted: set[Value],
        held: set[Value],
        weight: Callable[[Value], Value],
    ) -> None:
        """`rows` and `refuted` are as for `StepFacts`, and `weight` as for `RowSplit`."""
        self.step, self.placement = step, Placement(step, held)
        self.split = RowSplit(StepFacts(step, self.placement, rows, refuted), self.placement, weight)
        own = [x for x in step.variables if x not in held]
        self._handles = {x: ir.new_input(HANDLE) for x in own} | {x: x for x in step.resources}
        self.from_update: dict[Value, Value] = {}
        """For each input of the script's graph that the update gives: the step's value."""

    def collect(self, in_update: Callable[[Value], Value | None] = lambda x: None) -> dict[str, Value]:
        """Builds what the script's process computes after the ranks. Returns the results that it needs.

        `in_update` gives the update's value for one that only the update has.
        """
        step, split, placement = self.step, self.split, self.placement

        def given(x: Value) -> Value | None:
            if x in self._handles:
                return x if x in step.resources else reading(self._handles[x], x)
            if x.node.type == "Input":
                return None if x in placement.held else x
            if (x.node in split.callbacks or x.node not in placement.script_only) and (found := in_update(x)):
                self.from_update[value := ir.new_input(x)] = found
                return value
            return None

        known = -1
        while known < len(split.callbacks):  # What the ranks call back for must not run here once more.
            known = len(split.callbacks)
            self.from_update.clear()
            self._collector = collector = Collector(step, split, placement, given)
            self._outputs = [collector.whole(x) for x in step.outputs]
            self._new = {x: collector.whole(y) for x, y in step.written.items() if x not in placement.held}
            self._effects = {n: collector.copy(n) for n in placement.effects if n not in split.callbacks}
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
        early = [
            copy for n, copy in self._effects.items() if self.placement.from_weights.isdisjoint(n.inputs)
        ]
        sent = [collector.whole(x) for x in (*(field.source for field in fields), *supplied)]
        received = [*collector.results, *self.from_update]
        ranks = external("ranks", [*sent, token(early)], [*received, tf.TensorSpec([], tf.bool)])
        for index, x in enumerate(received):
            x.node, x.index, ranks.outputs[index] = ranks, index, x
        # A variable changes only once the ranks have succeeded, and after its old value has been read.
        last = [ranks, *self._effects.values()]
        for x, value in self._new.items():
            last.append(assignment(self._handles[x], value, [ranks, collector.whole(x).node]))
        handles = [*self._handles.values()]
        graph = export([handles, step.batch], [[*self._outputs, ranks.outputs[-1], token(last)]])
        return SplitStep(
            script_graph=graph,
            handles=[
                step.resources[x] if x in step.resources else handle_of(step.variables[x])
                for x in self._handles
            ],
            callbacks=[self._callback(node, handles) for node in self.split.callbacks],
            fields=fields,
            results={f"result {i}": how for i, (_, how) in enumerate(collector.results.values())},
            work=work,
            held=held,
            changed={id(handle_of(step.variables[x])) for x in step.written},
            gathered=self._gathered(),
            repeatable=self.placement.repeatable,
        )

    @staticmethod
    def _callback(node: Node, handles: list[Value]) -> SerializedGraph:
        inputs = [x if x.dtype == tf.resource else ir.new_input(x) for x in node.inputs]
        return export(
            [handles, [x for x in inputs if x.dtype != tf.resource]], [ir.copy_node(node, inputs).outputs]
        )

    def _gathered(self) -> list[str]:
        facts, later, found = self.split.facts, after_gradients(self.step), []
        # The rows of a sparse gradient are always gathered, so joining those of two lookups loses nothing.
        sparse = [d for tape in self.step.gradients for d in tape.values() if isinstance(d, Slices)]
        later.update(d.values for d in sparse)
        for node in self.step.nodes:
            runs_whole = node not in facts.operands and not self.split.wholes.keys().isdisjoint(node.outputs)
            on_ranks = not self.placement.from_weights.isdisjoint(node.outputs)
            if (
                runs_whole
                and on_ranks
                and later.isdisjoint(node.outputs)
                and any(isinstance(facts.fact(x), PerRow) for x in node.inputs)
            ):
                found.append(f"the {node.type} {node.origin.name}")
        return found
