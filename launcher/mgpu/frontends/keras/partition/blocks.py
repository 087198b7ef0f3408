"""Cutting the ranks' graph into the engine's chain of blocks.

A node of the backward pass goes into the block of the forward node that it differentiates. What depends only
on weights, or only on the batch, is computed again by each block that reads it, so that only activations and
their gradients travel.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from mgpu.engine.graph_chain import GraphBlock, Weight
from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition.export import export
from mgpu.frontends.keras.partition.graph import Node, Value

LINKS = ("Lookup", "Loss")
"""The nodes that are links of their own."""


class RowsOnly(Exception):
    """The step can be split by rows, but not further. The message says why, as a clause."""


def _is_shape(x: Value) -> bool:
    return x.node.type in ("Shape", "ShapeN", "Size") and x.shape.is_fully_defined()


def _packed(x: tf.Tensor, is_shape: bool) -> tf.Tensor:
    """TensorFlow keeps int32 on the host. A shape travels as an empty tensor, as in `engine.shapes`."""
    return (
        tf.zeros(tf.concat([[0], tf.reshape(tf.cast(x, tf.int32), [-1])], 0))
        if is_shape
        else tf.cast(x, tf.int64)
    )


def _unpacked(x: tf.Tensor, shape: tuple[int, ...] | None, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(x, dtype) if shape is None else tf.reshape(tf.shape(x, dtype)[1:], shape)


def _total(*terms: tf.Tensor) -> tf.Tensor:
    return tf.add_n([tf.cast(x, tf.float32) for x in terms])


@dataclass
class _Draft:
    """What a block takes and gives, by name."""

    reads: dict[str, Value] = field(default_factory=dict)
    writes: dict[str, Value] = field(default_factory=dict)
    gradient_reads: dict[str, Value] = field(default_factory=dict)
    gradient_writes: dict[str, Value] = field(default_factory=dict)
    terms: dict[Value, list[Value]] = field(default_factory=lambda: defaultdict(list))
    """Of the gradient of each weight."""


class Blocks:
    """Blocks have the even places of the chain, and `LINKS` the odd ones."""

    def __init__(self, roots: Sequence[Node], weights: dict[Value, Weight], row_fields: set[Value]) -> None:
        self._weights, self.nodes = weights, ir.ordered(roots)
        self._sources: dict[Node, set[Value]] = {}
        """For each node: the inputs and activations that it reads, directly or through what is recomputed."""
        self._anchored: set[Node] = set()
        for node in self.nodes:
            self._sources[node] = sources = {source for x in node.inputs for source in self._sources_of(x)}
            computes = not sources.isdisjoint(weights) and not sources.isdisjoint(row_fields)
            follows = any(x.node in self._anchored and not _is_shape(x) for x in sources)
            if computes or follows or node.type in LINKS:
                self._anchored.add(node)
        self.forward = [node for node in self.nodes if node in self._anchored and not node.origin.backward]
        self.specs: dict[str, tf.TensorSpec] = {}
        self._places: dict[Node, int] = {}
        self._drafts: dict[int, _Draft] = defaultdict(_Draft)
        self._names: dict[Value, str] = {}
        self._homes: dict[Value, int] = {}

    def _sources_of(self, x: Value) -> set[Value]:
        return {x} if x.node.type == "Input" or x.node in self._anchored else self._sources[x.node]

    def activations(self, node: Node) -> set[Value]:
        return {x for x in self._sources[node] if x.node in self._anchored}

    def weights(self, node: Node) -> set[Value]:
        return self._sources[node] & self._weights.keys()

    def cut(self, starts: Sequence[int]) -> dict[Node, int]:
        """`starts` are the orders at which blocks begin. Returns the place of each of the `LINKS`."""
        links = {node.origin.order: node for node in self.forward if node.type in LINKS}
        starts = sorted({*starts, *links})
        for node in (node for node in self.nodes if node in self._anchored):
            position = node.origin.position if node.origin.backward else node.origin.order
            own = None if position is None else 2 * bisect.bisect(starts, position)
            if node.type in LINKS:
                self._places[node] = 2 * starts.index(node.origin.order) + 1
            elif node.type == "LossGradient":
                self._places[node] = self._places[node.inputs[0].node]
            else:
                self._places[node] = self._place(self._sources[node], own, node.origin.backward)
            for weight in self.weights(node):
                self._homes.setdefault(weight, self._places[node])
        return {node: self._places[node] for node in links.values()}

    def _place(self, sources: set[Value], own: int | None, backward: bool) -> int:
        """A block that comes after its forward sources, or before its backward ones."""
        nodes = [x.node for x in sources if x.node in self._anchored]
        gradients = [self._places[node] // 2 * 2 for node in nodes if node.origin.backward]
        if backward and (gradients or own is not None):
            return min(gradients if own is None else [own, *gradients])
        return max([own or 0, *((self._places[node] + 1) // 2 * 2 for node in nodes)])

    def _block_for(self, x: Value) -> int:
        """The block that gives a value which leaves the chain."""
        if x.node in self._anchored and self._places[x.node] % 2 == 0:
            return self._places[x.node]
        sources = self._sources_of(x)
        homes = [self._homes.setdefault(weight, 0) for weight in sources & self._weights.keys()]
        return self._place(sources, max(homes, default=None), self._is_backward(x))

    def _is_backward(self, x: Value) -> bool:
        return any(y.node in self._anchored and y.node.origin.backward for y in self._sources_of(x))

    def name(self, x: Value, prefix: str = "tensor") -> str:
        """Under which links hand it on."""
        name = self._names.setdefault(x, f"{prefix} {len(self._names)}")
        self.specs[name] = x.spec
        return name

    def name_link_output(self, x: Value, name: str) -> str:
        self._names[x] = name
        return self.name(x)

    def add_result(self, name: str, x: Value) -> None:
        draft = self._drafts[self._block_for(x)]
        (draft.gradient_writes if self._is_backward(x) else draft.writes)[name] = x
        self.specs[name] = x.spec

    def add_link_input(self, link: Node) -> str:
        """Returns the name of the hidden states. Their gradient comes back under the same name."""
        (hidden,) = link.inputs
        self._drafts[min(self._block_for(hidden), self._places[link] - 1)].writes["hidden"] = hidden
        self.specs["hidden"] = hidden.spec
        return "hidden"

    def add_link_gradient(self, link: Node, gradient: Value) -> None:
        place = max(self._block_for(gradient), self._places[link] + 1)
        self._drafts[place].gradient_writes[self.name(link.outputs[0])] = gradient

    def add_gradient(self, weight: Value, gradient: Value) -> None:
        """Each block adds its own terms to the store, so a tied weight's gradient does not travel."""
        if gradient.node.type == "AddN":
            for term in gradient.node.inputs:
                self.add_gradient(weight, term)
        elif any(x.node in self._anchored for x in self._sources_of(gradient)):
            self._drafts[self._block_for(gradient)].terms[weight].append(gradient)
        else:
            self._drafts[self._homes.setdefault(weight, 0)].terms[weight].append(gradient)

    def _connect(self, place: int, x: Value) -> Value:
        """Has another block hand `x` to the one at `place`. Returns what that one then reads."""
        if x.dtype == tf.variant:
            raise RowsOnly(f"the list {x.node.origin.name} would have to go from block to block")
        source, draft = self._places[x.node], self._drafts[place]
        packs = source % 2 == 0 and (_is_shape(x) or x.dtype == tf.int32)
        sent = ir.apply(_packed, x, is_shape=_is_shape(x)) if packs else x
        received = ir.new_input(sent)
        if x.node.type == "LossGradient":
            draft.gradient_reads["hidden"] = received
        elif source < place:
            draft.reads[name := self.name(x)] = received
            self._drafts[source].writes.setdefault(name, sent)
            self.specs[name] = sent.spec
        else:
            draft.gradient_reads[name := f"{self.name(x, 'gradient')} for {place}"] = received
            self._drafts[source].gradient_writes[name] = sent
            self.specs[name] = sent.spec
        shape = tuple(x.shape) if _is_shape(x) else None
        return ir.apply(_unpacked, received, shape=shape, dtype=x.dtype) if packs else received

    def finish(self, unique: Callable[[str], str]) -> dict[int, GraphBlock]:
        """The blocks by place. `unique` turns a layer's name into one that no other link has."""
        copies: dict[tuple[int, Value], Value] = {}

        def inside(place: int, x: Value) -> Value:
            if (place, x) not in copies:
                if x.node.type == "Input":
                    copies[place, x] = x
                elif self._places.get(x.node, place) != place:
                    copies[place, x] = self._connect(place, x)
                else:
                    copy = ir.copy_node(x.node, [inside(place, y) for y in x.node.inputs])
                    copies.update({(place, y): z for y, z in zip(x.node.outputs, copy.outputs, strict=True)})
            return copies[place, x]

        def outputs(place: int, draft: _Draft) -> list[Value]:
            terms = [x for some in draft.terms.values() for x in some]
            return [
                inside(place, x) for x in [*draft.writes.values(), *draft.gradient_writes.values(), *terms]
            ]

        known = -1
        while known < len(copies):  # What one block asks of another may make that one ask for more.
            known = len(copies)
            for place, draft in [*self._drafts.items()]:
                if place % 2 == 0:
                    outputs(place, draft)
        return {
            place: self._block(draft, lambda x, place=place: inside(place, x), unique)  # type: ignore[misc]
            for place, draft in sorted(self._drafts.items())
            if place % 2 == 0
        }

    def _block(
        self, draft: _Draft, inside: Callable[[Value], Value], unique: Callable[[str], str]
    ) -> GraphBlock:
        writes, gradient_writes = ([*map(inside, x.values())] for x in (draft.writes, draft.gradient_writes))
        sums = {weight: [*map(inside, terms)] for weight, terms in draft.terms.items()}
        d_weights = {weight: ir.apply(_total, *x) if x[1:] else x[0] for weight, x in sums.items()}
        nodes = ir.ordered(x.node for x in (*writes, *gradient_writes, *d_weights.values()))
        inputs = [
            node.outputs[0] for node in sorted(nodes, key=lambda node: node.serial) if node.type == "Input"
        ]
        weights = [*dict.fromkeys([*(x for x in inputs if x in self._weights), *d_weights])]
        received = {*weights, *draft.reads.values(), *draft.gradient_reads.values()}
        reads = {x.node.origin.name: x for x in inputs if x not in received} | draft.reads
        graph = export(
            [weights, [*reads.values()], [*draft.gradient_reads.values()]],
            [writes, gradient_writes, [d_weights.get(weight) for weight in weights]],
        )
        held = [self._weights[weight] for weight in weights]
        name = unique(held[0].layer if held else "operations")
        return GraphBlock(
            name,
            (*reads,),
            (*draft.writes,),
            (*draft.gradient_reads,),
            (*draft.gradient_writes,),
            held,
            graph,
        )
