"""What each process has asked of its GPU."""

import array
import functools
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from null_gpu.build import libraries

TOTALS = {
    "kernels": r"cu(da)?LaunchKernel(Ex)?|cublasLtMatmul|cublas\w*[gG]emm\w*",
    "graphs": r"cuGraphLaunch",
    "graph_kernels": r"graphKernel",
    "waits_holding_gil": r"waitHoldingGil",
    "waits": r"cu(da)?(Ctx|Stream|Event|Device)Synchronize",
    "to_host": r"cuMemcpyDtoH\w*",
    "to_device": r"cuMemcpyHtoD\w*",
    "within_device": r"cuMemcpyDtoD\w*",
    "modules": r"cuModuleLoad\w*",
    "transfers": r"nccl(AllGather|ReduceScatter|AllReduce|Broadcast|Send|Recv)",
}


@dataclass(frozen=True)
class Process:
    pid: int
    rank: int | None
    """None for a process that mpirun did not start."""
    counts: Counter[str]
    """The calls of each function by its name, and the sums of `TOTALS` by theirs."""

    @classmethod
    def read(cls, path: Path) -> "Process":
        pid, rank, _ = path.name.split(".")
        calls = zip(_functions(), array.array("Q", path.read_bytes()), strict=False)
        counts = Counter({name: count for name, count in calls if count})
        for name, count in list(counts.items()):
            if total := _total(name):
                counts[total] += count
        return cls(int(pid), int(rank) if rank.isdecimal() else None, counts)


@functools.cache
def _functions() -> list[str]:
    return (libraries() / "names").read_text().split()


@functools.cache
def _total(function: str) -> str | None:
    return next((total for total, pattern in TOTALS.items() if re.fullmatch(pattern, function)), None)


def own_counts() -> Counter[str]:
    """Of this process, which runs on a null GPU. Subtract two readings to get those of a step."""
    path = next(Path(os.environ["NULL_GPU_FOLDER"]).glob(f"{os.getpid()}.*.counts"), None)
    return Process.read(path).counts if path else Counter()


def totals(counts: Counter[str]) -> dict[str, int]:
    return {name: counts[name] for name in TOTALS}
