"""How a GPU's free memory is divided between TensorFlow's allocator, CUDA's libraries and NCCL."""

from dataclasses import dataclass, replace
from typing import Self

from mgpu.units import MIB

_GRAIN = 64 * MIB
"""Free memory is rounded down to this, so that plans can be cached."""


def cuda_reserve(capability: float) -> int:
    """Half a GiB for the context, and what TensorFlow itself leaves to cuBLAS, cuDNN and loaded kernels."""
    if capability < 8:
        return 1536 * MIB
    return 2048 * MIB if capability < 9 else 2304 * MIB


def _communicator_reserve(capability: float) -> int:
    """NCCL has buffers for each channel, and opens more channels the faster the link is.

    The figures cover what NCCL's users report for NVLink: up to 688 MB on an A100, and 1.6 GB at most.
    """
    if capability >= 9:
        return 1600 * MIB
    with_nvlink = {6.0: 512 * MIB, 7.0: 512 * MIB, 8.0: 768 * MIB}
    return with_nvlink.get(capability, 256 * MIB)


@dataclass(frozen=True)
class GpuMemory:
    """The memory of a GPU that is left once CUDA's libraries have theirs."""

    shared: int
    """Bytes that the allocator and NCCL share."""
    per_communicator: int
    cap: int | None = None
    """The user's limit on the allocator."""

    @classmethod
    def of(cls, free: int, capability: float, cap: int | None = None) -> Self:
        shared = (free - cuda_reserve(capability)) // _GRAIN * _GRAIN
        return cls(shared, _communicator_reserve(capability), cap)

    @classmethod
    def tightest(cls, gpus: list[Self]) -> Self:
        """What holds on every one of them."""
        return cls(min(gpu.shared for gpu in gpus), max(gpu.per_communicator for gpu in gpus), gpus[0].cap)

    def limit(self, communicators: int) -> int:
        """The allocator's limit, on a rank that is a member of that many communicators."""
        left = max(self.shared - communicators * self.per_communicator, 0)
        return min(left, self.cap or left)

    def unplanned_limit(self, ranks: int) -> int:
        """The allocator's limit, where it has to be set before the layout is known, as for a script."""
        return self.limit(min(ranks - 1, 3))

    def with_larger_reserve(self) -> Self:
        return replace(self, per_communicator=2 * self.per_communicator)
