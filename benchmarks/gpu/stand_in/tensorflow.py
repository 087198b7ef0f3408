"""The little of TensorFlow that `mgpu.comm` calls, on CuPy's device memory.

Work is queued on a stream that the transport is not told of, as in TensorFlow.
"""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

# NCCL's stream must not wait for this one by itself, as it would for CUDA's default stream.
STREAM = cupy.cuda.Stream(non_blocking=True)


@dataclass(frozen=True)
class DType:
    name: str
    size: int


float32, bfloat16 = DType("float32", 4), DType("bfloat16", 2)
float16 = float64 = uint8 = int32 = int64 = None  # Named by `mgpu.comm`, but not used here.
_STORAGE = {float32: np.float32, bfloat16: np.uint16}  # The transport only copies bfloat16's bits.


class Shape(tuple[int, ...]):
    def as_list(self) -> list[int]:
        return list(self)

    def num_elements(self) -> int:
        return math.prod(self)


class Tensor:
    def __init__(self, array: cupy.ndarray) -> None:
        self.array, self.shape = array, Shape(array.shape)
        self.dtype = float32 if array.dtype == np.float32 else bfloat16

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.array.get(STREAM)


def constant(values: np.ndarray) -> Tensor:
    with STREAM:
        return Tensor(cupy.asarray(values))


def multiply(values: np.ndarray, factor: int) -> Tensor:
    with STREAM:
        return Tensor(cupy.asarray(values) * factor)


def slice(flat: Tensor, start: list[int], count: list[int]) -> Tensor:
    return Tensor(flat.array[start[0] : start[0] + count[0]])


def _empty(shape: list[int], dtype: DType) -> Tensor:
    with STREAM:  # Filled, so that an element which is never received shows.
        return Tensor(cupy.full(shape, 12345, _STORAGE[dtype]))


raw_ops = SimpleNamespace(Empty=_empty)
