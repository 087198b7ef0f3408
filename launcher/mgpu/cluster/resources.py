"""The cores and the memory that a Slurm job asks for, unless its user has."""

import os
from collections.abc import Sequence

from mgpu.cluster.batch import Directive
from mgpu.cluster.devices import RANK_OVERHEAD
from mgpu.units import GIB, MIB

_CORES_PER_GPU = 4
"""A rank has threads for the step, the transfers, the next batch, and saving or compiling."""
_MEMORY_PER_GPU = 16 * GIB
"""This holds TensorFlow, CUDA's libraries, the compiler, and the host's copy of a checkpoint."""
_MEMORY_PER_CPU_RANK = 4 * GIB
_LAUNCHER_MEMORY = 2 * GIB
"""Planning traces the model in processes of its own."""

_CORE_OPTIONS = {"-c", "--cpus-per-task", "--cpus-per-gpu"}
_MEMORY_OPTIONS = {"--mem", "--mem-per-cpu", "--mem-per-gpu"}
_GPU_OPTIONS = {"-G", "--gpus", "--gpus-per-node", "--gpus-per-socket", "--gpus-per-task"}
_VARIABLES = {
    "SBATCH_CPUS_PER_GPU": "--cpus-per-gpu",
    "SBATCH_MEM_PER_NODE": "--mem",
    "SBATCH_MEM_PER_CPU": "--mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "--mem-per-gpu",
}


def _megabytes(count: int) -> str:
    return f"{-(-count // MIB)}M"


def defaults(
    gpus: int | None, cpus: int | None, cap: int | None, given: Sequence[Directive]
) -> list[Directive]:
    """The options for a node with that many GPUs or CPU ranks. `given` are the user's own options.

    sbatch refuses two options for the same resource, so ours give way to any of the user's.
    """
    asked = {option for option, _ in given} | {o for name, o in _VARIABLES.items() if name in os.environ}
    by_gres = any(option == "--gres" and "gpu" in (value or "") for option, value in given)
    cores: Directive | None = ("--cpus-per-task", str(_CORES_PER_GPU))
    if gpus:
        memory = "--mem", _megabytes(gpus * _MEMORY_PER_GPU)
    elif cpus:
        each = (cap or _MEMORY_PER_CPU_RANK) + RANK_OVERHEAD
        cores, memory = None, ("--mem", _megabytes(cpus * each + _LAUNCHER_MEMORY))
    elif by_gres or asked & _GPU_OPTIONS:  # Only Slurm knows how many GPUs that makes.
        cores = "--cpus-per-gpu", str(_CORES_PER_GPU)
        memory = "--mem-per-gpu", _megabytes(_MEMORY_PER_GPU)
    else:
        memory = "--mem", _megabytes(max(_MEMORY_PER_GPU, (cap or 0) + RANK_OVERHEAD + _LAUNCHER_MEMORY))
    wanted = [(cores, _CORE_OPTIONS), (memory, _MEMORY_OPTIONS)]
    return [directive for directive, options in wanted if directive and not asked & options]
