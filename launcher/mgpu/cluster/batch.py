"""Writing a Slurm job script in which the user's text stays text, and the resources that it asks for."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from mgpu.cluster.devices import RANK_OVERHEAD
from mgpu.errors import InputError
from mgpu.units import GIB, MIB

Directive = tuple[str, str | None]
"""An option of sbatch, and its value."""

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


class Code(str):
    """A word that the shell is meant to expand."""


def parse(text: str) -> Directive:
    found = re.fullmatch(r"(--[a-z][\w-]*)(?:[= ](.*))?|(-[A-Za-z]) ?(.+)?", text, re.DOTALL | re.ASCII)
    if not found:
        raise InputError(f"--sbatch takes one option of sbatch, such as --sbatch=--mem=64G, not {text!r}.")
    return (found[1], found[2]) if found[1] else (found[3], found[4])


def _directive(option: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH {option}"
    if not value.isprintable():
        raise InputError(
            f"A job script cannot carry {value!r} for {option}. Leave out the control characters."
        )
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):  # sbatch has its own rules, and expands nothing.
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {option}{'=' if option.startswith('--') else ''}{value}"


def _word(text: str) -> str:
    """Always on one line: sbatch reads #PBS and #BSUB lines also inside a shell's quotes."""
    if isinstance(text, Code):
        return text
    if text.isprintable():
        return shlex.quote(text)
    escapes = {"\n": r"\n", "\t": r"\t", "\\": r"\\", "'": r"\'"}
    parts = (
        escapes.get(c, c if c.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(c)))
        for c in text
    )
    return f"$'{''.join(parts)}'"


def script(
    directives: Sequence[Directive], folder: Path, setup: Sequence[str], command: Sequence[Sequence[str]]
) -> str:
    """`setup` is shell code, and `command` the words of each line of one command."""
    lines = [
        "#!/bin/bash",
        *(_directive(*directive) for directive in directives),
        "",
        "set -e",
        f"cd {_word(str(folder))}",
        *setup,
        "",
        "# With exec, Slurm's signals reach mgpu. It takes its nodes and GPUs from the allocation.",
        "exec " + " \\\n  ".join(" ".join(map(_word, words)) for words in command),
    ]
    return "\n".join(lines) + "\n"


def _megabytes(count: int) -> str:
    return f"{-(-count // MIB)}M"


def default_resources(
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
