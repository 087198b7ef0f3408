"""A seeded fault campaign: kills, stops and terminates ranks and launchers, and compares with a calm run.

The seed fixes the faults, their order and their delays. Where in the code one lands depends on the machine.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import psutil

from runner import mgpu, row, setting, table

LAYOUTS = ["data=2,vocab=1,microbatches=1", "data=2,vocab=2,microbatches=1", "stages=2,microbatches=2"]
MODEL = [
    "model.vocab_size=61",
    "model.embedding_size=8",
    "model.state_size=8",
    "model.num_layers=1",
    "model.dropout=0.2",
    "data.seq_length=4",
    "train.batch_size=8",
    "train.precision=float32",
    "train.checkpoint_every=7",
    "train.validate_every=20",
    "train.patience=1000000",
    "parallel.xla=none",
    "parallel.split=rows",
]
HANG_SECONDS, TIMEOUT = 12, 400


class Fault(NamedTuple):
    target: str
    signal: signal.Signals
    moment: str


KINDS = [
    Fault(*kind)
    for kind in itertools.product(
        ["rank", "launcher"], [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ["start-up", "steps", "save"]
    )
]


class Run:
    """A run folder, and the launcher that is training in it."""

    def __init__(self, folder: Path, command: list[str]) -> None:
        self.folder, self._log = folder, folder.with_suffix(".log")
        self._command = [*command, "--cpus", "2", "--memory", "64MiB", "--out", str(folder)]
        self._read = 0
        self.launcher: subprocess.Popen[bytes] | None = None

    def launch(self, *flags: str) -> subprocess.Popen[bytes]:
        marks = {"CAMPAIGN_RUN": str(self.folder), "MGPU_HANG_SECONDS": str(HANG_SECONDS)}
        with self._log.open("ab") as log:
            self._read = log.tell()
            self.launcher = subprocess.Popen([*self._command, *flags], env=os.environ | marks, stderr=log)
        return self.launcher

    def said(self) -> str:
        """Since the ranks last started."""
        return self._log.read_bytes()[self._read :].decode(errors="replace")

    def is_training(self) -> bool:
        return "tokens/s" in self.said()

    def require(self, condition: object, claim: str) -> None:
        if not condition:
            print(f"Failed in {self.folder}: {claim}. The launcher said:\n{self.said()}", file=sys.stderr)
            raise SystemExit(1)

    def until(self, condition: Callable[[], object], claim: str, pause: float = 0.1) -> None:
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            self.require(time.monotonic() < deadline, f"{claim} within {TIMEOUT} s")
            time.sleep(pause)

    def processes(self) -> list[psutil.Process]:
        """Found by an inherited variable, so that orphans count."""
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("CAMPAIGN_RUN") == str(self.folder)]

    def ranks(self) -> dict[int, psutil.Process]:
        assert self.launcher
        found = {}
        for process in psutil.Process(self.launcher.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error, KeyError):
                found[int(process.environ()["OMPI_COMM_WORLD_RANK"])] = process
        return found

    def partials(self) -> set[Path]:
        return set(self.folder.glob("checkpoints/partial-*"))

    def ended(self, status: int) -> None:
        launcher = self.launcher
        assert launcher
        self.until(lambda: launcher.poll() is not None, "the launcher ends")
        self.require(launcher.returncode == status, f"exit status {status}, not {launcher.returncode}")
        if status == -signal.SIGKILL:
            self.until(lambda: not self.processes(), "the ranks follow a killed launcher", 0.5)
        self.require(not self.processes(), "no process is left")
        self.require("Traceback" not in self.said(), "no traceback is shown")
        self.launcher = None

    def strike(self, fault: Fault, delay: float, rank: int) -> bool:
        """Returns when the fault has been dealt with: True if it met a partly written checkpoint."""
        launcher, stale = self.launcher or self.launch(), self.partials()
        self.until(lambda: launcher.poll() is not None or len(self.ranks()) == 2, "the ranks start", 0.3)
        if fault.moment != "start-up":
            self.until(lambda: launcher.poll() is not None or self.is_training(), "training starts")
        time.sleep(delay * (5 if fault.moment == "start-up" else 1))
        ranks = self.ranks()
        if fault.moment == "save":
            stale |= self.partials()
            self.until(lambda: self.partials() - stale, "a save begins", 0.01)
            time.sleep(delay / 20)
        self.require(launcher.poll() is None and "Restarting" not in self.said(), "nothing fails unprovoked")
        (ranks[rank] if fault.target == "rank" else launcher).send_signal(fault.signal)
        saving = bool(self.partials() - stale)

        if fault.target == "rank":
            self.until(lambda: any(word in self.said() for word in ("Restarting", "Giving up")), "a reaction")
            # A rank that is stopped inside MPI's start cannot be told from those that wait there for it.
            frozen = rf"Rank {rank} is frozen|Ranks 0, 1 are frozen(?s:.*)start of MPI"
            named = (
                frozen if fault.signal == signal.SIGSTOP else rf"Rank {rank} was \w+ by {fault.signal.name}"
            )
            self.require(re.search(named, self.said()), f"rank {rank} is named")
            self.require(
                not any(process.is_running() for process in ranks.values()), "the old ranks are gone"
            )
            if "Giving up" in self.said():
                self.ended(1)
            else:
                self._read = self._log.read_bytes().rindex(b"Restarting") + len("Restarting")
        elif fault.signal == signal.SIGSTOP:  # For longer than a rank may be silent.
            time.sleep(HANG_SECONDS + 1)
            launcher.send_signal(signal.SIGCONT)
        else:
            self.ended(-fault.signal if fault.signal == signal.SIGKILL else 128 + fault.signal)
        return saving

    def records(self) -> list[dict[str, object]]:
        """All that is not a time or an amount of memory."""
        path, keys = self.folder / "metrics.jsonl", ("step", "loss", "gradient_norm", "valid_loss", "best")
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [
            {k: x for k, x in json.loads(line).items() if k in keys} for line in lines if line[-1] == "\n"
        ]

    def finish(self, steps: int) -> dict[str, bytes]:
        """Returns the last checkpoint's files."""
        self.launch("--steps", str(steps))
        self.ended(0)
        self.require("Restarting" not in self.said(), "nothing fails unprovoked")
        self.require(not [*self.folder.glob("checkpoints/damaged*")], "no checkpoint was damaged")
        return {path.name: path.read_bytes() for path in self.folder.glob(f"checkpoints/step-{steps}/*")}

    def close(self) -> None:
        if self.launcher:
            self.launcher.kill()
            self.launcher.wait()
            self.launcher = None


def campaign(folder: Path, layout: str, count: int, seed: int, part: slice) -> list[object]:
    """One run through a part of the layout's `count` faults. Returns its row of the table."""
    folder.mkdir()
    chance = random.Random(f"{seed} {layout}")
    faults = chance.sample(KINDS * -(-count // len(KINDS)), count)[part]
    sets = list(MODEL)
    for split, words in (("train", 2000), ("valid", 64)):
        (folder / split).write_text(" ".join(f"w{int(chance.paretovariate(0.5))}" for _ in range(words)))
        sets.append(setting(f"data.{split}", folder / split))
    chance.seed(f"{seed} {layout} {part.start}")
    command = mgpu("launch", "lstm_lm", sets, "--layout", layout)
    struck, calm, saving = Run(folder / "struck", command), Run(folder / "calm", command), 0
    with contextlib.closing(struck), contextlib.closing(calm):
        for number, fault in enumerate(faults, 1):
            print(
                f"run {folder.name}, fault {number}:",
                fault.signal.name,
                fault.target,
                fault.moment,
                file=sys.stderr,
                flush=True,
            )
            saving += struck.strike(fault, chance.random(), chance.randrange(2))
        struck.close()
        struck.until(lambda: not struck.processes(), "the ranks follow a killed launcher", 0.5)
        steps = sum("loss" in record for record in struck.records()) + 10
        found, expected = struck.finish(steps), calm.finish(steps)
        struck.require(struck.records() == calm.records(), "every loss equals the undisturbed run's")
        struck.require(found and found == expected, "the last checkpoint equals the undisturbed run's")
    counts = Counter((fault.target, fault.signal) for fault in faults)
    cells = [
        " / ".join(str(counts[target, n]) for n in dict.fromkeys(k.signal for k in KINDS))
        for target in ("rank", "launcher")
    ]
    return [layout, len(faults), *cells, saving, steps, "identical"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=2 * len(KINDS), help="for each layout")
    parser.add_argument("--layout", action="append", help="of 2 ranks; by default one of each kind")
    parser.add_argument("--runs", type=int, default=2, help="that share a layout's faults. All run at once")
    parser.add_argument("--out", type=Path, help="a new folder to keep the runs in")
    options = parser.parse_args()
    parts = [slice(first, None, options.runs) for first in range(options.runs)]
    cases = list(itertools.product(options.layout or LAYOUTS, parts))
    table("Layout", "Faults", "Rank: kill / stop / terminate", "Launcher", "In a save", "Steps", "Result")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(cases)) as threads:
        (out := (options.out or Path(scratch)).absolute()).mkdir(exist_ok=True)
        runs = [
            threads.submit(campaign, out / str(number), layout, options.faults, options.seed, part)
            for number, (layout, part) in enumerate(cases)
        ]
        for run in as_completed(runs):
            row(*run.result())


if __name__ == "__main__":
    main()
