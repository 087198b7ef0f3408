"""Running a part of a graph that may have `EXTERNAL` nodes, as a few calls with tasks between them."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from mgpu.engine.compiled import compiled_if
from mgpu.engine.fast_call import FastCall
from mgpu.engine.shapes import carried_shape, carrier_spec, shape_carrier
from mgpu.engine.subgraphs import EXTERNAL, Part, Subgraphs, Tensors


class Task(NamedTuple):
    """What an external node asks for."""

    kind: str
    number: int
    inputs: Tensors


Perform = Callable[[list[Task]], list[list[Any]]]
"""Carries out tasks that do not depend on each other. Returns the outputs of each, as tensors or arrays."""

Stage = Callable[[Callable[..., Tensors]], Callable[..., Any]]
"""Turns the function that gives a part's fetches into the one that is called."""


def _rounds(operations: list[tf.Operation]) -> list[list[tf.Operation]]:
    """The external nodes, grouped by how many others must come before them."""
    depths: dict[tf.Operation, int] = defaultdict(int)
    rounds: dict[int, list[tf.Operation]] = defaultdict(list)
    for op in operations:
        depths[op] = max(
            (depths[other] for other in (*(x.op for x in op.inputs), *op.control_inputs)), default=0
        )
        if op.type == EXTERNAL:
            rounds[depths[op]].append(op)
            depths[op] += 1
    return [rounds[depth] for depth in sorted(rounds)]


class Program:
    """A function from a part's feeds to its fetches."""

    def __init__(
        self,
        graph: Subgraphs,
        part: Part,
        weights: Callable[[], Tensors],
        perform: Perform,
        xla: bool = False,
        last: Stage | None = None,
        once: bool = False,
    ) -> None:
        """With `last`, it returns what that makes of the fetches. `once` is as for `Subgraphs.cut`."""
        self._graph, self._weights, self._perform, self._xla = graph, weights, perform, xla
        operations = graph.operations(part)
        rounds = _rounds(operations) if any(op.type == EXTERNAL for op in operations) else []
        segments = [part]
        if rounds:
            arrivals = [part.feeds, *([x for op in ops for x in op.outputs] for ops in rounds)]
            results = [*([x for op in ops for x in op.inputs] for ops in rounds), part.fetches]
            *segments, final = graph.cut(arrivals, results, once=once)
            segments.append(Part(final.feeds, part.fetches, final.after))
        self._feeds = _names(part.feeds)
        self._last = self._call(segments[-1], last), _names(segments[-1].feeds)
        self._steps: list[tuple[Any, ...]] = []
        wanted = set(self._last[1])
        for segment, ops in reversed([*zip(segments, rounds, strict=False)]):
            tasks = [(*_task(op), _names(op.inputs), _names(op.outputs)) for op in ops]
            call = self._call(segment, None), _names(segment.feeds), _names(segment.fetches)
            self._steps.insert(0, (*call, tasks, wanted))
            wanted = wanted.union(_names(segment.feeds))

    def _call(self, segment: Part, stage: Stage | None) -> FastCall:
        def run(*inputs: tf.Tensor) -> Tensors:
            graph, operations = self._graph, self._graph.operations(segment)
            if not self._xla:
                return graph.run(segment, operations, *self._weights(), *inputs)
            inputs = tuple(map(carried_shape, segment.feeds, inputs))
            return list(
                map(shape_carrier, segment.fetches, graph.run(segment, operations, *self._weights(), *inputs))
            )

        specs = [carrier_spec(x) if self._xla else tf.TensorSpec(x.shape, x.dtype) for x in segment.feeds]
        return FastCall((stage or functools.partial(compiled_if, self._xla))(run), specs)

    def __call__(self, *inputs: Any) -> Tensors:
        known = dict(zip(self._feeds, inputs, strict=True))
        for call, feeds, fetches, tasks, wanted in self._steps:
            if fetches:
                known.update(zip(fetches, call(*[known[name] for name in feeds]), strict=True))
            outputs = self._perform(
                [Task(kind, number, [known[x] for x in names]) for kind, number, names, _ in tasks]
            )
            for (*_, names), values in zip(tasks, outputs, strict=True):
                known.update(zip(names, values, strict=True))
            known = {name: x for name, x in known.items() if name in wanted}
        call, feeds = self._last
        return call(*[known[name] for name in feeds])


def _task(op: tf.Operation) -> tuple[str, int]:
    kind, _, number = op.get_attr("token").decode().partition(" ")
    return kind, int(number or 0)


def _names(tensors: Any) -> list[str]:
    return [x.name for x in tensors]
