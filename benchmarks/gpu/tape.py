"""A training step as StableHLO programs and the order of their calls. Free of TensorFlow and JAX."""

import functools
import json
import math
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import numpy as np

_SAMPLED = 256


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]
    dtype: str
    state: bool = False
    """It outlasts the step, as a weight does."""
    positive: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Call:
    label: str
    """The part of the step that it counts towards."""
    program: int
    inputs: list[str]
    outputs: list[str]
    """One with the name of an input replaces it, in place."""


@dataclass
class Tape:
    title: str
    state_bytes: int = 0
    """Weights, gradients and the optimizer's state."""
    flags: str = ""
    """For XLA."""
    planned_bytes: int = 0
    """The planner's estimate of the memory besides the state."""
    planned_seconds: dict[str, float] = field(default_factory=dict)
    programs: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """The inputs that cannot be random, and samples of the results that TensorFlow computed."""

    def initial(self, name: str) -> np.ndarray:
        """The same on every machine, so that weights need not be stored."""
        if name in self.arrays:
            return self.arrays[name]
        value = self.values[name]
        pool = np.roll(_pool(value.dtype), zlib.crc32(name.encode()))
        return np.resize(np.abs(pool) if value.positive else pool, value.shape)

    def save(self, path: Path) -> None:
        description = {**vars(self), "arrays": {}}
        text = json.dumps(description, default=asdict).encode()
        np.savez_compressed(path, tape=np.frombuffer(text, np.uint8), allow_pickle=False, **self.arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays = dict(np.load(path))
        fields = json.loads(arrays.pop("tape").tobytes())
        calls = [Call(**call) for call in fields["calls"]]
        values = {name: Value(**value) for name, value in fields["values"].items()}
        return cls(**fields | {"calls": calls, "values": values, "arrays": arrays})


def sample_name(call: int, output: str) -> str:
    return f"{output} after call {call}"


def sample(result: np.ndarray) -> np.ndarray:
    flat = np.ravel(result)
    return flat[np.linspace(0, flat.size - 1, min(flat.size, _SAMPLED), dtype=int)].astype(np.float32)


@functools.cache
def _pool(dtype: str) -> np.ndarray:
    """Of a prime length, so that no two rows of a matrix repeat. Small enough to keep recurrences stable."""
    return np.random.RandomState(0).normal(0, 0.02, 250_007).astype(dtype)
