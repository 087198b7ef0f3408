"""Splitting a step for the engine: into a chain of blocks, sharded tables, and a sharded update."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from mgpu.engine.graph_chain import GraphChain, GraphLookup, GraphSoftmax, GraphTable, TokenLoss, Weight
from mgpu.engine.subgraphs import EXTERNAL
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition.blocks import Blocks, RowsOnly
from mgpu.frontends.keras.partition.copies import weights_of
from mgpu.frontends.keras.partition.cuts import alive_before, choose_cuts
from mgpu.frontends.keras.partition.facts import Partial
from mgpu.frontends.keras.partition.graph import Node, Value
from mgpu.frontends.keras.partition.lowering import Step
from mgpu.frontends.keras.partition.split_step import EngineWork, Location, Partition, SplitStep
from mgpu.frontends.keras.partition.update import ShardedUpdate, after_gradients, find_slots, slot_kind
from mgpu.frontends.keras.partition.vocabulary import Vocabulary
from mgpu.run.checkpoints import WEIGHTS

_HALVES = (tf.float16, tf.bfloat16)


class _NeededWhole(Exception):
    """The step has a use for a table besides those that work on its shards."""


@dataclass(frozen=True)
class Stored:
    """A weight that another step has put on the ranks."""

    weight: Weight
    location: Location
    sharded: bool
    """Whether it is a table, which a vocabulary group shares."""
    stages: set[int]
    block: str | None
    """The first that reads it, if the ranks gather each block's weights in turn."""


def _reshaped(x: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    return tf.reshape(x, shape)


def _require_one_update(step: Step) -> None:
    if len(step.gradients) > 1 or any(x not in step.variables for tape in step.gradients for x in tape):
        raise RowsOnly("it takes several gradients")
    if others := [x for tape in step.gradients for x in tape if x.dtype not in (tf.float32, *_HALVES)]:
        raise RowsOnly(f"it trains {others[0].node.origin.name} in {others[0].dtype.name}")
    later, from_batch = after_gradients(step), ir.descendants(step.nodes, step.batch)
    for node in (node for node in step.nodes if not later.isdisjoint(node.outputs)):
        for x in node.inputs:
            if (
                x in from_batch
                and x not in later
                and not x.node.origin.backward
                and x.dtype.is_floating
                and not x.shape.is_fully_defined()
            ):
                raise RowsOnly("it goes back to the batch after taking its gradient")


class _ChainBuilder:
    def __init__(
        self,
        step: Step,
        rows: set[Value],
        refuted: set[Value],
        path: Callable[[tf.Variable], str],
        whole: set[Value],
        stored: dict[str, Stored] | None,
    ) -> None:
        """No weight that is needed `whole` is sharded. With `stored`, the step may use only those."""
        self._step, self._stored = step, stored
        self._paths = {x: path(variable) for x, variable in step.variables.items()}
        self._slots = find_slots(step) if step.gradients else {}
        frozen = {x for x in weights_of(step) if x not in step.written and x.dtype in (tf.float32, *_HALVES)}
        if stored is not None:
            frozen = {x for x in step.variables if self._paths[x] in stored}
            whole = whole | {x for x in frozen if not stored[self._paths[x]].sharded}
            if not frozen or not frozen.isdisjoint(step.written):
                raise RowsOnly("it has no use for the weights on the ranks, or changes them")
        self._weights = frozen.union(self._slots)
        self._inputs: dict[Value, Value] = {}
        held = self._weights.union(*self._slots.values())
        self.partition = Partition(step, rows, refuted, held, self._read)
        self._split, self._placement = self.partition.split, self.partition.placement
        self._tables: set[Value] = set()
        self._vocabulary = Vocabulary(step, self._split, self._placement, self._weights - whole)
        self._tables = self._vocabulary.tables
        if not self._tables.isdisjoint(self._inputs):
            raise _NeededWhole(*self._tables.intersection(self._inputs))
        loss = self._vocabulary.loss
        self._transposed = {loss.table} if loss and loss.transposed else set()

    def _read(self, x: Value) -> Value:
        if x in self._tables:
            raise _NeededWhole(x)
        if x not in self._weights or (self._stored and self._stored[self._paths[x]].sharded):
            raise RowsOnly(f"it needs all of {self._paths[x]} at once")
        self._inputs[x] = value = ir.new_input(tf.TensorSpec(x.shape if x.shape.rank else [1], x.dtype))
        return value if x.shape.rank else ir.apply(_reshaped, value, shape=())

    def _weight(self, x: Value, dtype: tf.DType) -> Weight:
        shape = tuple(x.shape)[::-1] if x in self._transposed else tuple(x.shape) or (1,)
        trained = x in self._slots
        weight = Weight(self._paths[x], shape, trained, dtype, x.dtype if trained else dtype)
        if self._stored is None:
            return weight
        kept = self._stored[weight.path]
        if (kept.weight.dtype, kept.location.transposed) != (dtype, x in self._transposed):
            raise RowsOnly(f"it reads {weight.path} in another form")
        return kept.weight

    def _narrowed(self, nodes: list[Node]) -> dict[Value, Weight]:
        """A weight that is only ever cast to 16 bits is stored in those."""
        users = defaultdict(list)
        for node in nodes:
            for x in node.inputs:
                users[x].append(node)
        weights = {}
        for x, value in self._inputs.items():
            types = {node.outputs[0].dtype if node.type == "Cast" else None for node in users[value]}
            stays = self._stored and self._stored[self._paths[x]].weight.dtype == x.dtype
            if len(types) == 1 and (dtype := types.pop()) in _HALVES and not stays:
                value.dtype = dtype
                for node in users[value]:
                    node.become_identity(value)
            weights[value] = self._weight(x, value.dtype)
        return weights

    def build(self, devices: int, memory: float) -> SplitStep:
        step, split, partition, vocabulary = self._step, self._split, self.partition, self._vocabulary
        update, later = None, after_gradients(step)
        if step.gradients:
            update = ShardedUpdate(step, split, self._placement, self._slots, self._paths, self._transposed)
        results = partition.collect(lambda x: update.collector.whole(x) if update and x in later else None)
        for_update = {
            f"update {i}": found
            for i, found in enumerate(update.collector.results.values() if update else ())
        }
        results |= {name: value for name, (value, _) in for_update.items()}
        vocabulary.add_gradients()
        gradients = self._gradients()
        ends = [
            *results.values(),
            *gradients.values(),
            *filter(None, (x.gradient for x in vocabulary.lookups)),
        ]
        roots = [x.node for x in ends]
        if vocabulary.loss_node and step.gradients:
            roots.append(vocabulary.loss_node)
        weights = self._narrowed([*ir.ordered(roots), *(ir.add_node("End", [x], []) for x in ends)])
        from_batch = self._placement.from_batch
        sizeable = {x for x, (source, _) in split.fields.items() if source in from_batch and not x.is_scalar}
        blocks = Blocks(roots, weights, sizeable)
        if self._stored is None:
            places = blocks.cut(
                choose_cuts(blocks.forward, blocks.activations, blocks.weights, devices, memory)
            )
        else:
            places = blocks.cut(self._stage_starts(blocks, weights))
        for name, x in results.items():
            blocks.add_result(name, x)
        for x, gradient in gradients.items():
            blocks.add_gradient(self._inputs[x], gradient)
        chain = self._chain(blocks, places, frozenset(results))
        traced = update.finish([*partition.from_update.values()]) if update else None
        work = EngineWork(
            chain, traced, {name: how for name, (_, how) in for_update.items()}, self._stages(chain)
        )
        supplied = [*update.supplied.values()] if update else []
        scales = {link.scales for link in chain.links if isinstance(link, TokenLoss)}
        fields = [replace(field, gradient=field.name in scales) for field in partition.fields(chain.fields)]
        return partition.finish(work, fields, supplied, self._locations(chain))

    def _gradients(self) -> dict[Value, Value]:
        """This rank's part of each dense gradient that a block adds to the store."""
        found = {}
        for x, gradient in self._step.gradients[0].items() if self._step.gradients else ():
            if x not in self._tables:
                self._split.whole(x)
            if x not in self._tables and isinstance(gradient, Value):
                part = self._split.form(gradient, Partial())
                found[x] = part if x.shape.rank else ir.apply(_reshaped, part, shape=(1,))
        return found

    def _chain(self, blocks: Blocks, places: dict[Node, int], results: frozenset[str]) -> GraphChain:
        split, links, counts = self._split, dict[int, Any](), Counter[str]()

        def unique(name: str) -> str:
            counts[name] += 1
            return name if counts[name] == 1 else f"{name} ({counts[name]})"

        def field(x: Value) -> str:
            return split.field(x, by_rows=True).node.origin.name

        for lookup in (lookup for lookup in self._vocabulary.lookups if lookup.node in places):
            (vectors,) = lookup.node.outputs
            table: Any = GraphTable(self._weight(lookup.table, self._vocabulary.dtype(lookup.table)))
            name = blocks.name_link_output(vectors, unique(table.rows.layer))
            links[places[lookup.node]] = GraphLookup(
                name, table, field(lookup.ids), lookup.gradient is not None
            )
            if lookup.gradient:
                blocks.add_link_gradient(lookup.node, lookup.gradient)
        loss, loss_node = self._vocabulary.loss, self._vocabulary.loss_node
        if loss and loss_node in places:
            table = GraphTable(self._weight(loss.table, self._vocabulary.dtype(loss.table)))
            bias = Weight(f"{table.rows.path} bias", (table.size,), False, tf.float32)
            layer: Any = GraphSoftmax(
                unique(table.rows.layer), table, self._weight(loss.bias, tf.float32) if loss.bias else bias
            )
            read = {x for node in blocks.nodes for x in node.inputs}
            outputs = tuple(blocks.name(x) for x in loss_node.outputs if x.index == 0 or x in read)
            hidden, scales = blocks.add_link_input(loss_node), field(loss.scales) if loss.scales else None
            links[places[loss_node]] = TokenLoss(
                layer, hidden, field(loss.targets), "tokens", scales, outputs
            )
        links |= blocks.finish(unique)
        inputs = {x.node.origin.name: x.spec for x in (*split.fields, split.first, split.counts, split.share)}
        used = {
            name for link in links.values() for name in (*link.reads, *_host_fields(link))
        } & inputs.keys()
        dtypes = {weight.dtype for link in links.values() for weight in link.weights}
        dtype = next((dtype for dtype in _HALVES if dtype in dtypes), tf.float32)
        has_rows = any(by_rows for x, (_, by_rows) in split.fields.items() if x.node.origin.name in used)
        separable = has_rows and not any(node.type == EXTERNAL for node in blocks.nodes)
        specs = blocks.specs | {name: inputs[name] for name in used}
        return GraphChain([links[place] for place in sorted(links)], specs, used, dtype, separable, results)

    def _locations(self, chain: GraphChain) -> list[Location]:
        variables, locations = self._step.variables, []
        present = {weight.path for link in chain.links for weight in link.weights}
        if missing := [self._paths[x] for x in self._slots if self._paths[x] not in present]:
            raise RowsOnly(f"no block has a use for {missing[0]}")
        for x in (x for x in variables if x in self._weights and self._paths[x] in present):
            locations.append(own := Location(variables[x], self._paths[x], WEIGHTS, x in self._transposed))
            for index, slot in enumerate(self._slots.get(x, ())):
                locations.append(replace(own, variable=variables[slot], kind=slot_kind(index)))
        return locations

    def _stage_starts(self, blocks: Blocks, weights: dict[Value, Weight]) -> list[int]:
        """A block ends where the next weight is not on the stages that have all of the block's, or is
        gathered with others."""
        assert self._stored is not None
        starts, stages, block, last = [], None, None, 0
        alive = alive_before(blocks.forward, blocks.activations)
        for place, node in enumerate(blocks.forward):
            for x in blocks.weights(node):
                stored = self._stored[weights[x].path]
                having = stored.stages
                if stages is not None and (stages.isdisjoint(having) or stored.block != block):
                    best = min(range(min(last + 1, place), place + 1), key=alive.__getitem__)
                    starts.append(blocks.forward[best].origin.order)
                    stages = None
                stages = having if stages is None else stages & having
                block, last = stored.block, place
        return starts

    def _stages(self, chain: GraphChain) -> dict[str, int] | None:
        if self._stored is None:
            return None
        stage_of, stage = {}, 0
        # The zeros that stand for a loss's missing bias are no variable.
        variables = set(self._paths.values())
        for link in chain.links:
            weights = [weight for weight in link.weights if weight.path in variables]
            known = [self._stored[w.path].stages for w in weights if w.path in self._stored]
            options = [x for x in set.intersection(*known) if x >= stage] if known else [stage]
            if not options or len(known) < len(weights):
                raise RowsOnly("it reads the weights in another order")
            stage_of[link.name] = stage = min(options)
        return stage_of


def _host_fields(link: Any) -> list[str]:
    """The fields that a lookup or a loss reads on the host."""
    return [name for role in ("ids", "targets", "scales") if (name := getattr(link, role, None))]


def on_the_engine(
    step: Step,
    rows: set[Value],
    refuted: set[Value],
    path: Callable[[tf.Variable], str],
    devices: int,
    memory: float = math.inf,
    stored: dict[str, Stored] | None = None,
) -> SplitStep:
    """`memory` is each device's. Raises `RowsOnly` if the engine cannot take the step."""
    _require_one_update(step)
    whole: set[Value] = set()
    while True:
        try:
            return _ChainBuilder(step, rows, refuted, path, whole, stored).build(devices, memory)
        except _NeededWhole as needed:
            whole.update(needed.args)
