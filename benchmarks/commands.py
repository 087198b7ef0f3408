"""How long each command takes, and a step that has next to no arithmetic. Needs an otherwise idle machine."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from faults import MODEL
from runner import CORES, launch, pinned, row, table

PLAN = "plan --instance p2.8xlarge nematus_wmt17"
COMMANDS = [  # With how often each runs. Later ones use what earlier ones leave.
    ("--help", 5),
    ("launch nematus_wmt17 --set train.batch_sise=1", 5),
    ("init demo", 1),
    (PLAN, 1),
    (PLAN, 5),
    ("doctor", 1),
    ("doctor --cpus 2", 1),
    ("launch demo", 1),
    ("report runs/demo", 5),
    ("evaluate runs/demo", 1),
    ("generate runs/demo", 1),
    ("export runs/demo", 1),
]


def seconds(command: str, folder: str) -> float:
    start, words = time.perf_counter(), pinned(CORES, sys.executable, "-m", "mgpu", *command.split())
    result = subprocess.run(words, cwd=folder, input="twenty one\n", capture_output=True, text=True)
    if result.returncode != 2 * ("--set" in command):
        raise RuntimeError(f"mgpu {command}\n{result.stderr}")
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MGPU_CACHE"] = scratch
        table("mgpu", "Median seconds", "Runs")
        for command, count in COMMANDS:
            row(command, f"{statistics.median(seconds(command, scratch) for _ in range(count)):.2f}", count)
        table("A tiny language model, ranks", "Median ms a step")
        for ranks in (1, 2):
            run = launch("lstm_lm", MODEL, 500, "--cpus", ranks, "--layout", f"data={ranks}")
            row(ranks, f"{1e3 * statistics.median(step['seconds'] for step in run.steps):.1f}")
