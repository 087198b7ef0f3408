"""Reading memory and work off a traced graph, without running it.

The model is traced once with a distinct prime in each of the batch's dimensions. Factorising any tensor's
shape then shows how its size grows with the batch.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from mgpu.compat.graphs import called_graphs
from mgpu.engine.backward_split import BlockGraph
from mgpu.engine.layout import RECOMPUTE_SPAN
from mgpu.engine.subgraphs import Tensors
from mgpu.layers.tracing import ancestors
from mgpu.plan.profile import DEGREES, WORK, PassProfile
from mgpu.recipe.settings import Recompute

_LOOPS = ("While", "StatelessWhile")
_KERNELS = ("PartitionedCall", "StatefulPartitionedCall")
_PRODUCTS = ("MatMul", "BatchMatMulV2")
_REDUCTIONS = ("Sum", "Mean", "Max")
_VIEWS = ("Identity", "Reshape", "ExpandDims", "Squeeze", "StridedSlice", "StopGradient", "TensorListSetItem")
_RANDOM_WORDS = "StatelessRandomUniformFullIntV2"
"""A script's noise draws a few more than it uses, which would hide how their number grows with the batch."""
_ARGUMENTS_PER_LAUNCH = 8
"""Passing this many arguments to a kernel costs as much as launching it."""
_KERNEL_SCRATCH = 8
"""Bytes for each element of a fused kernel's largest input, if it reduces: XLA keeps float32 copies. Any
other kernel is allowed half."""


class Reader:
    """Turns the sizes in a graph that was traced at its `shape` into polynomials."""

    def __init__(self, axes: int, sizes: Iterable[int]) -> None:
        """No prime may divide one of the model's own `sizes`."""
        sizes = list(sizes)
        primes = [
            n for n in range(1009, 1300) if all(n % d for d in range(2, 37)) and all(s % n for s in sizes)
        ]
        self._primes = primes[: 1 + axes]
        self.shape = [primes[0], *(RECOMPUTE_SPAN * prime for prime in self._primes[1:])]
        """Rows and lengths to trace with. Lengths divide into whole spans, and need no padding."""
        self._zero = np.zeros(DEGREES ** len(self.shape))

    def polynomial(self, value: int) -> np.ndarray:
        coefficient, index = float(value), 0
        for prime, size in zip(self._primes, self.shape, strict=True):
            power = max(power for power in range(DEGREES) if value % prime**power == 0)
            coefficient, index = coefficient / size**power, index * DEGREES + power
        result = self._zero.copy()
        result[index] = coefficient
        return result

    def size(self, x: tf.Tensor | tf.TensorSpec) -> np.ndarray:
        return self.polynomial(_bytes(x))

    def passes(
        self, trace: BlockGraph, recompute: Recompute, names: Sequence[tuple[tf.Tensor, str]]
    ) -> list[PassProfile]:
        named = {_root(x).name: name for x, name in names}
        weights = {x.name for x in trace.weights}
        parts, profiles = trace.parts(recompute), []
        alive = list(trace.inputs)
        for index, part in enumerate(parts):
            operations = trace.operations(part)
            alive += [*part.feeds, *part.fetches]
            later = {x.name for other in parts[index + 1 :] for x in other.feeds}
            roots = {_root(x).name: _root(x) for x in alive if x.name in later}
            read = [*part.fetches, *(x for op in operations for x in op.inputs)]
            work = self._work(operations, 1)
            work[WORK.index("calls")] += self.polynomial(1)
            profiles.append(
                PassProfile(
                    peaks=[peak.tolist() for peak in self._peaks(operations, part.fetches)],
                    held=sum(
                        (self.size(x) for n, x in roots.items() if n not in {*named, *weights}), self._zero
                    ).tolist(),
                    pinned=sorted(named[name] for name in roots if name in named),
                    work=work.tolist(),
                    reads_weights=any(x.name in weights for x in read),
                )
            )
        return profiles

    def _peaks(self, operations: list[tf.Operation], results: Tensors) -> list[np.ndarray]:
        last_use = {_root(x).name: index for index, op in enumerate(operations) for x in op.inputs}
        last_use |= {_root(x).name: len(operations) for x in results}
        live: dict[str, np.ndarray] = {}
        peaks = [self._zero]
        for index, op in enumerate(operations):
            made = {x.name: self.size(x) for x in op.outputs if _root(x) is x}
            live |= made
            for scratch in self._scratch(op) if made else []:
                moment = sum(live.values(), scratch)
                if not any((moment <= peak).all() for peak in peaks):
                    peaks = [moment, *(peak for peak in peaks if not (peak <= moment).all())]
            live = {name: size for name, size in live.items() if last_use.get(name, 0) > index}
        return peaks

    def _scratch(self, op: tf.Operation) -> list[np.ndarray]:
        if op.type in _LOOPS:
            return self._peaks(_body(op), called_graphs(op)[0].outputs)
        if op.type in _KERNELS:
            return [
                self.polynomial(
                    _KERNEL_SCRATCH // (1 if _reduced(op) else 2) * max(map(_elements, op.inputs))
                )
            ]
        return [self._zero]

    def _work(self, operations: list[tf.Operation], repeats: int) -> np.ndarray:
        total = np.zeros((len(WORK), len(self._zero)))

        def count(kind: str, *amounts: int) -> None:
            for amount in amounts:
                total[WORK.index(kind)] += self.polynomial(amount * repeats)

        for op in operations:
            count("operations", 1)
            if op.type in _LOOPS:  # Its second input is the most iterations.
                turns = int(tf.get_static_value(op.inputs[1]) or 1)
                total += self._work(_body(op), repeats * turns)
                count("operations", turns * len(op.inputs))
            elif op.type in _PRODUCTS:
                flipped = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
                count("kernels", 1)
                count(
                    "flops", 2 * _elements(op.outputs[0]) * (op.inputs[0].shape[-2 if flipped else -1] or 1)
                )
                count("matrix_elements", _elements(op.inputs[1]))
                count("bytes", _bytes(op.inputs[0]), 4 * _elements(op.outputs[0]))
            elif multiplications := _multiplications(op):
                count("kernels", 1)
                count("flops", 2 * multiplications)
                count("bytes", *map(_bytes, [*op.inputs, *op.outputs]))
            elif op.type in _KERNELS:
                count("kernels", 1 + (len(op.inputs) + len(op.outputs)) // _ARGUMENTS_PER_LAUNCH)
                count("kernel_elements", *map(_elements, [*op.inputs, *op.outputs]))
                count("reduced_elements", *_reduced(op))
            elif any(_root(x) is x and x.dtype != tf.variant for x in op.outputs):
                count("bytes", *map(_bytes, [*op.inputs, *op.outputs]))
        return total


def _multiplications(op: tf.Operation) -> int:
    """Those of an einsum, or of a convolution or either of its gradients."""
    if op.type == "Einsum" and len(op.inputs) == 2 and op.inputs[0].shape.rank:
        operands, result = op.get_attr("equation").decode().split("->")
        before, _, after = operands.split(",")[0].partition("...")
        shape = op.inputs[0].shape
        sizes = dict(zip(before, shape, strict=False)) | dict(zip(after[::-1], shape[::-1], strict=False))
        return _elements(op.outputs[0]) * math.prod(n or 1 for axis, n in sizes.items() if axis not in result)
    if not op.type.startswith(("Conv", "DepthwiseConv")):
        return 0
    kernel = op.outputs[0] if "BackpropFilter" in op.type else op.inputs[1]
    images = op.inputs[2] if "Backprop" in op.type else op.outputs[0]
    depth = kernel.shape[:2] if op.type.startswith("Depthwise") else kernel.shape[:-1]
    return _elements(images) * (depth.num_elements() or 1)


def _body(loop: tf.Operation) -> list[tf.Operation]:
    graph = called_graphs(loop)[0]
    needed = ancestors(graph.outputs)
    return [op for op in graph.get_operations() if op in needed and op.type != "Placeholder"]


def _reduced(kernel: tf.Operation) -> list[int]:
    """The elements that go into each of its reductions."""
    graph = called_graphs(kernel)[0]
    reductions = (op for op in ancestors(graph.outputs) if op.type in _REDUCTIONS)
    return [
        _elements(op.inputs[0]) for op in reductions if _elements(op.inputs[0]) > _elements(op.outputs[0])
    ]


def _elements(x: tf.Tensor | tf.TensorSpec) -> int:
    if isinstance(x, tf.Tensor) and x.op.type == _RANDOM_WORDS:
        x = next((op.outputs[0] for op in x.consumers() if op.type in ("Slice", "GatherV2")), x)
    return math.prod(size or 1 for size in x.shape) if x.shape.rank else 1


def _bytes(x: tf.Tensor | tf.TensorSpec) -> int:
    if x.dtype != tf.variant:
        return _elements(x) * x.dtype.size
    if x.op.type not in ("TensorListReserve", "EmptyTensorList"):
        return 0
    shape, count = map(tf.get_static_value, x.op.inputs)
    if x.op.type == "EmptyTensorList" or shape is None:
        return _filled_bytes(x)
    return abs(math.prod(np.ravel(shape).tolist())) * int(count or 1) * x.op.get_attr("element_dtype").size


def _filled_bytes(empty: tf.Tensor) -> int:
    """Of a list that a loop adds to at each turn, as TensorFlow's own gradient of a loop does."""
    for loop in (op for op in empty.consumers() if op.type in _LOOPS):
        last = called_graphs(loop)[0].outputs[[x is empty for x in loop.inputs].index(True)]
        while last.op.type == "Identity":
            last = last.op.inputs[0]
        if last.op.type in ("TensorListPushBack", "TensorListSetItem"):
            return int(tf.get_static_value(loop.inputs[1]) or 1) * _bytes(last.op.inputs[-1])
    return 0


def _root(x: tf.Tensor) -> tf.Tensor:
    """The tensor whose memory `x` shares."""
    op = x.op
    if op.type in _VIEWS:
        return _root(op.inputs[0])
    if op.type == "IdentityN" or (
        op.type in _LOOPS and (x.dtype == tf.variant or _invariant(op, x.value_index))
    ):
        return _root(op.inputs[x.value_index])
    return x


def _invariant(loop: tf.Operation, index: int) -> bool:
    return _root(called_graphs(loop)[0].outputs[index]) is called_graphs(loop)[0].inputs[index]
