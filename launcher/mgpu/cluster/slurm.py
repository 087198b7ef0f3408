"""What a Slurm allocation holds, and handing a stopped job back to the queue."""

import os
import re
import signal
import subprocess

from mgpu.cluster.hosts import Entry
from mgpu.errors import InputError


def ask(*command: str, text: str | None = None) -> str:
    """Runs one of Slurm's commands."""
    try:
        result = subprocess.run(command, input=text, capture_output=True, text=True, errors="surrogateescape")
    except FileNotFoundError:
        raise InputError(f"Slurm's {command[0]} is not on the PATH.") from None
    if result.returncode:
        raise InputError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def _in_step() -> bool:
    """The shell that salloc opens on a node has one of the highest numbers, and stands for the whole job."""
    return int(os.environ.get("SLURM_STEP_ID", 1 << 32)) < 0xFFFFFFF0


def step_tasks() -> int:
    """How many times srun started this command. With --pty, only one task gets what the user types."""
    alone = not _in_step() or "SLURM_PTY_PORT" in os.environ
    return 1 if alone else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def _repeated(text: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2, 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def nodes() -> list[Entry]:
    """The job's nodes that this command has to itself. A lone task of srun has only its own."""
    listing, here = os.environ.get("SLURM_JOB_NODELIST"), os.environ.get("SLURMD_NODENAME")
    if not listing or (_in_step() and "SLURM_PTY_PORT" not in os.environ):
        return []
    names = [listing] if listing == here else ask("scontrol", "show", "hostnames", listing).split()
    # Unless tasks were asked for, Slurm counts cores in their place.
    asked = "SLURM_NTASKS" in os.environ or "SLURM_NTASKS_PER_NODE" in os.environ
    tasks = _repeated(os.environ.get("SLURM_TASKS_PER_NODE", "")) if asked else []
    return [
        Entry(name, "" if name == here else f"srun://{name}", tasks=count)
        for name, count in zip(names, tasks + [1] * len(names), strict=False)
    ]


def due_again(number: int, advanced: bool) -> str | None:
    """The job's id, if it belongs back in the queue now that the signal `number` has stopped its run.

    SIGUSR1 is the warning before the time limit. SIGTERM comes of scancel too, so Slurm is asked.
    """
    job = os.environ.get("SLURM_JOB_ID")
    if not job or number not in (signal.SIGUSR1, signal.SIGTERM):
        return None
    state = ask("scontrol", "show", "job", job).partition("\n")[2]
    if not re.search(r"JobState=RUNNING.*\bRequeue=1 .*\bBatchFlag=1", state, re.DOTALL):
        return None
    # A job that is too short to take one step would come back for ever.
    if not (re.search(r"\bPreemptTime=\d", state) or (number == signal.SIGUSR1 and advanced)):
        return None
    return job
