"""Whether memory stays flat over a long run, and how long a save holds up full-size WMT17."""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from faults import MODEL
from runner import MIB, launch, mgpu, row, table

LAYOUT = "data=2,vocab=2,microbatches=1"


def memory(steps: int) -> None:
    """With a save every 50 steps and a validation every 1,000. Host memory is the resident set."""
    sets = [*MODEL, "train.checkpoint_every=50", "train.validate_every=1000"]
    table("Step", "Device peak of each rank, bytes", "Host MiB of each rank", "of the launcher")
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--cpus", 2, "--layout", LAYOUT, "--steps", steps + 100, "--out", scratch]
        metrics, marks = (
            Path(scratch, "metrics.jsonl"),
            [steps // 25, *range(steps // 5, steps + 1, steps // 5)],
        )
        with subprocess.Popen(mgpu("launch", "lstm_lm", sets, *flags), stderr=subprocess.DEVNULL) as process:
            while marks and process.poll() is None:
                time.sleep(1)
                with contextlib.suppress(OSError, IndexError):
                    last = json.loads(metrics.read_text().rsplit("\n", 2)[-2])
                    if "loss" in last and last["step"] >= marks[0]:
                        launcher, marks = psutil.Process(process.pid), marks[1:]
                        ranks = [p for p in launcher.children(True) if "OMPI_COMM_WORLD_RANK" in p.environ()]
                        *own, its = (f"{p.memory_info().rss / MIB:.1f}" for p in [*ranks, launcher])
                        row(last["step"], " / ".join(map(str, last["peak_bytes"])), " / ".join(own), its)
        if process.returncode:
            raise SystemExit(process.returncode)


def stall(steps: int, flags: list[str]) -> None:
    """The same steps twice, the second time with saves. A save's thread also takes the CPU from CPU ranks."""
    calm, saving = (
        launch("nematus_wmt17", [f"train.checkpoint_every={n}"], steps, *flags) for n in (1000, 4)
    )
    table(
        "Save after step",
        "Mean step without saves, s",
        "Training waited, s",
        "Next 4 steps took longer by, s",
    )
    step = statistics.mean(record["seconds"] for record in calm.steps[4:])
    for first in range(4, steps - 3, 4):
        before, after = (run.steps[first : first + 4] for run in (calm, saving))
        waited = sum(record["save_seconds"] for record in after)
        longer = sum(record["seconds"] for record in after) - sum(record["seconds"] for record in before)
        row(first, f"{step:.2f}", f"{waited:.3f}", f"{longer:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="`stall` passes other flags to mgpu launch.")
    parser.add_argument("what", choices=["memory", "stall"])
    parser.add_argument("--steps", type=int, help="by default 5000 for memory, 12 for stall")
    options, rest = parser.parse_known_args()
    memory(options.steps or 5000) if options.what == "memory" else stall(options.steps or 12, rest)
