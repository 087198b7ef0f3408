"""The fault campaign on a Keras script: kills and freezes its ranks, and compares with a calm run."""

import argparse
import contextlib
import random
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from faults import Fault, Run
from runner import row, table

WAYS = {"whole copies": [], "engine": ["--layout", "stages=2,microbatches=2"], "strategy": []}


class ScriptRun(Run):
    """A launch of `endless.py`, which keeps its own files beside the run folder."""

    def __init__(self, folder: Path, way: str) -> None:
        super().__init__(folder, [sys.executable, "-m", "mgpu", "launch", *WAYS[way]])
        self.own, self.steps_before = folder.with_suffix(".own"), 0
        self.own.mkdir()
        self._command += [str(Path(__file__).with_name("endless.py")), "--", str(self.own), way]

    def steps(self) -> int:
        return sum("loss" in record for record in self.records())

    def is_training(self) -> bool:
        return self.steps() > self.steps_before + 1

    def end_at(self, step: int) -> bytes:
        """Returns the final weights."""
        (self.own / "next").write_text(str(step))
        (self.own / "next").rename(self.own / "last step")
        if not self.launcher:
            self.launch()
        self.ended(0)
        return (self.own / "weights.npy").read_bytes()


def campaign(folder: Path, way: str, count: int, seed: int) -> list[object]:
    folder.mkdir()
    chance = random.Random(f"{seed} {way}")
    signals = chance.sample([signal.SIGKILL, signal.SIGSTOP] * -(-count // 2), count)
    struck, calm = ScriptRun(folder / "struck", way), ScriptRun(folder / "calm", way)
    with contextlib.closing(struck), contextlib.closing(calm):
        for number, sent in enumerate(signals, 1):
            moment = "steps" if number % 4 else "start-up"
            print(f"{way}, fault {number}: {sent.name} in {moment}", file=sys.stderr, flush=True)
            struck.strike(Fault("rank", sent, moment), chance.random(), chance.randrange(2))
            struck.require(struck.launcher, "the launch goes on")
            struck.steps_before = struck.steps()
        found = struck.end_at(struck.steps() + 10)
        struck.require(found == calm.end_at(struck.steps()), "the weights equal the undisturbed run's")
        struck.require(struck.records() == calm.records(), "every loss equals the undisturbed run's")
    return [way, signals.count(signal.SIGKILL), signals.count(signal.SIGSTOP), struck.steps(), "identical"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=10, help="for each way to train")
    options = parser.parse_args()
    table("Way", "Kills", "Freezes", "Steps", "Result")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(WAYS)) as threads:
        runs = [
            threads.submit(campaign, Path(scratch, way), way, options.faults, options.seed) for way in WAYS
        ]
        for run in runs:
            row(*run.result())


if __name__ == "__main__":
    main()
