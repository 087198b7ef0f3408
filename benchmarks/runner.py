"""Running `mgpu` as a user would, and printing what it measured."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mgpu.worker.device_setup import fast_kernels

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
CORES = sorted(os.sched_getaffinity(0))[:2]
MIB = 1 << 20
os.environ.update(fast_kernels())  # For the peers and the peak too.


def setting(key: str, value: object) -> str:
    return f"{key}={json.dumps(value, default=str)}"


_TEXT = DATA / "nematus_test"
EUROPARL = [
    setting("data.train", [_TEXT / f"corpus.{side}" for side in ("en", "de")]),
    setting("data.dictionaries", [_TEXT / f"vocab.{side}.json" for side in ("en", "de")]),
]
EUROPARL_EPOCH = 11
"""Steps at batch 80."""


@dataclass(frozen=True)
class Run:
    plan: dict[str, Any]
    steps: list[dict[str, Any]]
    validations: list[dict[str, Any]]
    first_step_seconds: float
    """From the command to the end of step 1."""
    retried: bool
    """It ran out of memory at least once."""
    input_share: float
    """Of the steps after the first, the most that a rank spent waiting for its batch."""

    def tokens_per_second(self, skip: int) -> float:
        return sum(s["tokens"] for s in self.steps[skip:]) / sum(s["seconds"] for s in self.steps[skip:])

    @property
    def peaks(self) -> list[int]:
        return self.steps[-1]["peak_bytes"]

    @property
    def layout(self) -> str:
        text = ",".join(f"{key}={value}" for key, value in self.plan["layout"].items())
        text += " along time" * self.plan["along_time"]
        text += ", sharded weights" * (self.plan["shard"] == "weights")
        return text + ", offload" * (self.plan["offload"] == "optimizer")


def pinned(cores: Sequence[int], *command: object) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]


def mgpu(
    verb: str, recipe: str, sets: Sequence[str], *flags: object, cores: Sequence[int] = CORES
) -> list[str]:
    overrides = [word for override in sets for word in ("--set", override)]
    return pinned(cores, sys.executable, "-m", "mgpu", verb, recipe, *overrides, *flags)


def launch(
    recipe: str,
    sets: Sequence[str],
    steps: int,
    *flags: object,
    cores: Sequence[int] = CORES,
    cold: bool = False,
    out: Path | None = None,
) -> Run:
    """`cold` starts from an empty cache, as the first launch on a new machine does."""
    with tempfile.TemporaryDirectory() as scratch:
        out, first = out or Path(scratch, "run"), 0.0
        environment = os.environ | ({"MGPU_CACHE": scratch} if cold else {})
        command = mgpu("launch", recipe, sets, *flags, "--steps", steps, "--out", out, cores=cores)
        start, said = time.perf_counter(), ""
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            for line in process.stderr or ():
                said += line
                first = first or line.startswith("step 1/") * (time.perf_counter() - start)
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)}\n{said}")
        records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        trained, validated = ([r for r in records if key in r] for key in ("loss", "valid_loss"))
        plan, timeline = (json.loads((out / f"{name}.json").read_text()) for name in ("plan", "timeline"))
        waiting = max(seconds.get("input", 0) / sum(seconds.values()) for seconds in timeline["seconds"])
        return Run(plan, trained, validated, first, "out of memory" in said, waiting)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*columns: str) -> None:
    print()
    row(*columns)
    row(*["---"] * len(columns))
