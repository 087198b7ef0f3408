"""Where to cut the ranks' graph into blocks: at even shares of its work, where few tensors are alive."""

import itertools
import math
from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np
import tensorflow as tf

from mgpu.frontends.keras.partition.graph import Node, Value

MOST_BLOCKS = 16
"""More would balance stages better, and cost more calls."""
_BLOCKS_IN_MEMORY = 32
"""A model has more blocks if the weights of so many would not fit a device. A rank that gathers sharded
weights needs room for about four."""
_MOST_SMALL_BLOCKS = 256
_WEIGHTS_IN_A_BLOCK = 1 << 20
_PRODUCTS = ("MatMul", "BatchMatMulV2", "Einsum", "Conv", "Conv2D", "Conv3D", "While", "StatelessWhile")
_PRODUCTS_PER_ELEMENT = 50
"""About so many multiplications take as long as reading and writing an element."""
_UNKNOWN_SIZE = 32


def elements(x: Value) -> int:
    return math.prod(size or _UNKNOWN_SIZE for size in x.shape) if x.shape.rank else 1


def _work(node: Node, weights: set[Value]) -> float:
    written = sum(map(elements, node.outputs))
    if node.type not in _PRODUCTS:
        return written
    depth = sum(elements(weight) / weight.shape[-1] for weight in weights)
    return written * (1 + depth / _PRODUCTS_PER_ELEMENT)


def _depth(before: Node, after: Node) -> int:
    """How deep inside the model's layers a cut between these two lies."""
    scopes = zip(before.origin.name.split("/"), after.origin.name.split("/"), strict=False)
    return len([*takewhile(lambda pair: pair[0] == pair[1], scopes)])


def alive_before(nodes: Sequence[Node], activations: Callable[[Node], set[Value]]) -> np.ndarray:
    """How many tensors a cut before each node would have to carry. It is infinite where none is possible."""
    places = {node: place for place, node in enumerate(nodes)}
    last_use = {x: place for place, node in enumerate(nodes) for x in activations(node) if x.node in places}
    alive = np.zeros(len(nodes))
    for x, end in last_use.items():
        if x.dtype == tf.variant:  # A list cannot travel.
            alive[places[x.node] + 1 : end + 1] = np.inf
        elif x.dtype != tf.int32:  # Those are shapes.
            alive[places[x.node] + 1 : end + 1] += 1
    alive[1:][np.diff([node.origin.order for node in nodes]) == 0] = np.inf
    return alive


def choose_cuts(
    nodes: Sequence[Node],
    activations: Callable[[Node], set[Value]],
    weights: Callable[[Node], set[Value]],
    devices: int,
    memory: float,
) -> list[int]:
    """The orders at which blocks start. `nodes` are the forward pass's, with what each of them reads."""
    alive = alive_before(nodes, activations)
    first_use = {weight: place for place, node in reversed([*enumerate(nodes)]) for weight in weights(node)}
    sizes = np.bincount([*first_use.values()], [*map(elements, first_use)], len(nodes))
    if not sizes.any():
        return []
    work = np.array([_work(node, weights(node)) for node in nodes], float)
    done = np.concatenate([[0], np.cumsum(work / work.sum() + sizes / sizes.sum()) / 2])
    count = min(MOST_BLOCKS, max(2 * devices, int(sizes.sum() // _WEIGHTS_IN_A_BLOCK)))
    weighty = np.flatnonzero(sizes)
    # It grows in large steps, so that a little more memory seldom changes the cuts, and with them the plan.
    while count < min(4 * sizes.sum() * _BLOCKS_IN_MEMORY / memory, _MOST_SMALL_BLOCKS):
        count *= 2
    options: list[int] = []
    for before, after in itertools.pairwise(weighty):
        if np.isfinite(fewest := alive[before + 1 : after + 1].min()):
            options += [place for place in range(before + 1, after + 1) if alive[place] == fewest]
    cuts: list[int] = []
    for share, near in itertools.groupby(options, lambda place: round(done[place] * count)):
        best = min(
            near, key=lambda p: (alive[p], _depth(nodes[p - 1], nodes[p]), abs(done[p] * count - share))
        )
        if sizes[cuts[-1] if cuts else 0 : best].any():
            cuts.append(best)
    return [nodes[place].origin.order for place in cuts]
