"""A stand-in for NVIDIA's libraries whose kernels do nothing. See README.md."""

from null_gpu.counts import own_counts, totals
from null_gpu.hooks import after_import
from null_gpu.machine import CUDA_OUT_OF_MEMORY, KINDS, NCCL_OUT_OF_MEMORY, Machine, fail_next, hang_transfers

__all__ = [
    "CUDA_OUT_OF_MEMORY",
    "KINDS",
    "NCCL_OUT_OF_MEMORY",
    "Machine",
    "after_import",
    "fail_next",
    "hang_transfers",
    "own_counts",
    "totals",
]
