"""A machine with null GPUs, as the environment of the processes that are to run on it."""

import ctypes
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from null_gpu.build import DRIVER, libraries
from null_gpu.counts import Process

_HERE = Path(__file__).resolve().parent

CUDA_OUT_OF_MEMORY = 2
NCCL_OUT_OF_MEMORY = 1


class Kind(NamedTuple):
    name: str
    capability: str
    mib: int


KINDS = {
    "V100": Kind("Tesla V100-SXM2-16GB", "7.0", 16384),
    "T4": Kind("Tesla T4", "7.5", 15360),
    "A100": Kind("NVIDIA A100-SXM4-40GB", "8.0", 40960),
    "H100": Kind("NVIDIA H100 80GB HBM3", "9.0", 81559),
}


@dataclass(frozen=True)
class Machine:
    folder: Path
    """Gets a file of counts for each process."""
    gpus: int = 1
    kind: str = "A100"
    mib: int | None = None
    """Each GPU's memory, if not that of its kind."""
    communicator_mib: int = 0
    """What NCCL takes of it for each communicator."""
    cuda: int = 13000
    """The driver's version of CUDA, as 1000 * major + 10 * minor."""
    supplies: Sequence[str] = ()
    """Modules that every Python process imports first, besides `null_gpu.supplied`. See `after_import`."""
    trace: bool = False
    """Whether each process records its streams, events and waits. See `ordering.py`."""

    def variables(self) -> dict[str, str]:
        """To be set on top of this process's environment."""
        self.folder.mkdir(parents=True, exist_ok=True)
        kind = KINDS[self.kind]
        own_supplies = ["null_gpu.supplied", "null_gpu.marks"] if self.trace else ["null_gpu.supplied"]
        return {
            "NULL_GPU_FOLDER": str(self.folder.resolve()),
            "NULL_GPUS": str(self.gpus),
            "NULL_GPU_NAME": kind.name,
            "NULL_GPU_CAPABILITY": kind.capability,
            "NULL_GPU_MIB": str(self.mib or kind.mib),
            "NULL_GPU_COMMUNICATOR_MIB": str(self.communicator_mib),
            "NULL_GPU_CUDA": str(self.cuda),
            "NULL_GPU_TRACE": str(int(self.trace)),
            "NULL_GPU_SUPPLIES": " ".join([*own_supplies, *self.supplies]),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self.gpus))),
            "PATH": _before("PATH", _HERE / "bin", Path(sys.executable).parent),
            "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", libraries()),
            "PYTHONPATH": _before("PYTHONPATH", _HERE / "startup", _HERE.parent),
            # Autotuning compares the results of kernels.
            "XLA_FLAGS": f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}".strip(),
        }

    def environment(self) -> dict[str, str]:
        """The whole of it, for `subprocess`."""
        return dict(os.environ) | self.variables()

    def processes(self) -> list[Process]:
        """Those that have loaded the driver so far, running or ended, in the order of their ids."""
        return sorted(map(Process.read, self.folder.glob("*.counts")), key=lambda process: process.pid)

    def ranks(self) -> dict[int, Counter[str]]:
        """The counts of each rank, summed over its launches and restarts."""
        found: dict[int, Counter[str]] = {}
        for process in self.processes():
            if process.rank is not None:
                found.setdefault(process.rank, Counter()).update(process.counts)
        return dict(sorted(found.items()))

    def traces(self) -> list[list[str]]:
        """The lines of each rank's trace, in the order of the ranks."""
        paths = [path for path in self.folder.glob("*.trace") if path.suffixes[0] != ".none"]
        paths.sort(key=lambda path: int(path.suffixes[0][1:]))
        return [path.read_text().splitlines() for path in paths]

    def fail(
        self, function: str, status: int, call: int = 1, rank: int | None = 0, always: bool = False
    ) -> None:
        """Makes that call of a function return `status`, in the next process of that rank or in every one."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"failure-{'none' if rank is None else rank}"
        path.write_text(f"{function} {call} {status} {int(always)}")


def fail_next(function: str, status: int) -> None:
    """From inside a process on a null GPU: makes its next call of that function return `status`."""
    ctypes.CDLL(DRIVER).null_gpu_fail(function.encode(), 1, status)


def hang_transfers(hang: bool) -> None:
    """From inside a process on a null GPU: whether a query finds that its transfers have not ended."""
    ctypes.CDLL(DRIVER).null_gpu_hang_transfers(hang)


def _before(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
