"""Running a short program on ranks of this host, outside any run."""

import os
import subprocess
import sys
from collections.abc import Mapping

from mgpu.cluster import mpi, shared_memory


def on_this_host(environment: Mapping[str, str]) -> dict[str, str]:
    """Without the marks of a Slurm job, so that a command keeps to this host and starts its own ranks."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith("PMIX_MCA_") or not name.startswith(("SLURM_", "PMI_", "PMIX_"))
    }


def run(ranks: int, gpus: bool, arguments: list[str], seconds: int) -> subprocess.CompletedProcess[str]:
    """Gives Python `arguments` on each rank. Raises `TimeoutExpired` after ending ranks that hang."""
    python = [sys.executable, "-P"]
    command = [*python, "-m", "mgpu.cluster.reaper", *mpi.mpirun(ranks, *python, *arguments)]
    environment = shared_memory.environment(ranks, gpus) | on_this_host(mpi.environment())
    reading, writing = os.pipe()
    with (
        open(reading) as orders,
        subprocess.Popen(
            command,
            stdin=orders,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
            errors="replace",
        ) as reaper,
        open(writing, "wb"),  # Closing it makes the reaper end the ranks.
    ):
        output, errors = reaper.communicate(timeout=seconds)
    return subprocess.CompletedProcess(command, reaper.returncode, output, errors)
