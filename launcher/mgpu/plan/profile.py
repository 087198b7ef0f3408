"""What the planner knows of a model. Free of TensorFlow.

Every quantity is a polynomial in a micro-batch's rows and lengths, kept as its coefficients, so one survey
of the model answers for any batch.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from mgpu.engine.split import padded
from mgpu.recipe.settings import Recompute

DEGREES = 3
"""Each variable occurs to the power 0, 1 or 2."""

Polynomial = list[float]

WORK = (
    "calls",
    "operations",
    "kernels",
    "flops",
    "matrix_elements",
    "kernel_elements",
    "reduced_elements",
    "bytes",
)
"""What a pass spends its time on. `Rates` has the seconds for one of each."""


def monomials(shape: Sequence[float]) -> np.ndarray:
    """The vector that evaluates a polynomial at `shape`: rows, then lengths."""
    return functools.reduce(np.kron, [float(size) ** np.arange(DEGREES) for size in shape])


def gradient_name(name: str) -> str:
    return f"d {name}"


def _between(earlier: list[list[str]], later: list[list[str]]) -> list[set[str]]:
    """For each place in a chain: the names that both a link before it and a link after it have."""
    return [set().union(*earlier[:i]) & set().union(*later[i:]) for i in range(len(earlier) + 1)]


class PassProfile(BaseModel):
    """The memory and the work of one of a block's three passes."""

    peaks: list[Polynomial]
    """Bytes that the pass has allocated, at each moment that can be its peak."""
    held: Polynomial
    """Bytes that the block keeps afterwards, besides `pinned`."""
    pinned: list[str]
    """The named tensors that it keeps alive."""
    work: list[Polynomial]
    """One for each entry of WORK."""
    reads_weights: bool


class LinkProfile(BaseModel):
    """One link of the chain, and the tensors that it exchanges with others."""

    name: str
    kind: Literal["block", "lookup", "loss", "total"]
    reads: list[str]
    """Without the batch's fields."""
    writes: list[str]
    gradient_reads: list[str]
    gradient_writes: list[str]
    """The gradients that its backward pass takes and gives, by their tensors' names."""
    passes: dict[Recompute, list[PassProfile]] = {}
    """Of a block: forward, backward and weights, for each way to recompute that differs."""
    table: tuple[int, int] = (0, 0)
    """Of a lookup or loss: its rows and width."""
    ids: Polynomial = []
    """Of a lookup or loss: its ids in a micro-batch."""


class BucketProfile(BaseModel):
    """Weights that are stored together."""

    users: list[str]
    by_rows: bool
    itemsize: int
    weights: dict[str, tuple[int, ...]]
    trained: bool
    master: bool
    """Whether a float32 copy is kept of its working weights."""
    slot_itemsize: int
    drawn: int
    """The most elements that are initialised at once."""

    @functools.cached_property
    def elements(self) -> int:
        return sum(map(math.prod, self.weights.values()))

    @functools.cached_property
    def largest(self) -> int:
        return max(map(math.prod, self.weights.values()))

    @functools.cached_property
    def padding(self) -> int:
        """At most. A table's depends on how its rows are divided."""
        if self.by_rows:
            return sum(padded(1, shape) for shape in self.weights.values())
        return sum(padded(math.prod(shape), shape) for shape in self.weights.values()) - self.elements


class Profile(BaseModel):
    """A whole model."""

    links: list[LinkProfile]
    buckets: list[BucketProfile]
    tensors: dict[str, Polynomial]
    """The bytes of each tensor that links exchange."""
    causal: bool
    separable: bool = True
    """Whether parts of a batch can go through it one after another."""
    from_script: bool = False

    @functools.cached_property
    def loss(self) -> LinkProfile | None:
        """The link that has the sharded cross-entropy."""
        return next((link for link in self.links if link.kind == "loss"), None)

    @functools.cached_property
    def used(self) -> list[list[BucketProfile]]:
        """The buckets of each link."""
        return [[bucket for bucket in self.buckets if link.name in bucket.users] for link in self.links]

    @functools.cached_property
    def crossing(self) -> list[set[str]]:
        """The tensors that exist before each link, and after the last."""
        return _between([link.writes for link in self.links], [link.reads for link in self.links])

    @functools.cached_property
    def returning(self) -> list[set[str]]:
        """The gradients that go back at those places."""
        return _between([x.gradient_reads for x in self.links], [x.gradient_writes for x in self.links])

    @property
    def parameters(self) -> int:
        return sum(bucket.elements for bucket in self.buckets)


class Rates(BaseModel):
    """A device's seconds for one of each kind of work."""

    step: float = 0
    """What the host takes for a step while the device has nothing to do."""
    calls: float
    """From Python into TensorFlow."""
    operations: float
    kernels: float
    """Launches of a fused kernel."""
    flops: float
    matrix_elements: float
    """Read from the matrix of a product, which is what a product of few rows waits for."""
    kernel_elements: float
    bytes: float
    """Read or written by any other operation."""
    transfers: float
    transfer_bytes: float

    @property
    def reduced_elements(self) -> float:
        """A reduction inside a kernel reads its input once more, but from the cache."""
        return self.kernel_elements / 2

    @functools.cached_property
    def vector(self) -> np.ndarray:
        return np.array([getattr(self, kind) for kind in WORK])
