"""CPU time and memory of reading parallel text, at a usual size and at ten times that. Needs no TensorFlow.

The text is synthetic, drawn by Zipf's law from 32,000 words. Each row comes from a process of its own.
Resident memory includes the pages of the prepared files that the process has touched. All ranks share those
and the kernel can drop them, so private memory is given too.
"""

import argparse
import itertools
import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from mgpu.data.order import longest, steps_per_epoch, training_batches
from mgpu.data.prepared import prepare
from mgpu.engine.feed import Feed
from mgpu.engine.layout import Layout
from mgpu.engine.split import Splitter
from mgpu.recipe.load import find, load
from runner import MIB, row, setting, table

WORDS, BATCH, BLOCK = 32_000, 80, 50_000
STAGES = ("launcher, first time", "launcher, cached", "rank, one epoch", "rank, resuming at an epoch's end")


def write(path: Path, count: int, length: int, seed: int) -> None:
    """One block of lines over and over, which costs a reader as much as fresh ones."""
    chance, words = np.random.default_rng(seed), np.array([f"w{i}" for i in range(WORDS)], object)
    odds, ends = 1 / np.arange(1, WORDS + 1), chance.integers(1, 2 * length, BLOCK).cumsum()
    tokens = np.split(chance.choice(words, ends[-1], p=odds / odds.sum()), ends[:-1])
    with path.open("w") as file:
        file.writelines(itertools.islice(itertools.cycle(" ".join(line) + "\n" for line in tokens), count))


def work(stage: str, overrides: list[str]) -> None:
    task = load(find("nematus_wmt17"), overrides).task()
    examples = task.examples(prepare(task).folder, "train")
    assert examples is not None
    if stage.startswith("launcher"):  # As the planner samples the data.
        longest(examples)
        list(itertools.islice(training_batches(examples, BATCH, 0, 0), 20))
        return
    feed = Feed(Splitter(Layout(data=8), BATCH, longest(examples), False), 0, 1)
    steps = steps_per_epoch(examples, BATCH)
    done = steps - 1 if "resuming" in stage else 0
    for step, indices in zip(
        range(done, steps + 1), training_batches(examples, BATCH, 1, done), strict=False
    ):
        feed.batch(examples, indices, step + 1)


def measure(stage: str, overrides: list[str]) -> tuple[float, int, int]:
    """CPU seconds, and the peaks of resident and of private memory, which are sampled every 5 ms."""
    process, finished, peaks = psutil.Process(), threading.Event(), np.zeros(2, int)

    def watch() -> None:
        while not finished.wait(0.005):
            memory = process.memory_info()
            np.maximum(peaks, (memory.rss, memory.rss - memory.shared), out=peaks)

    threading.Thread(target=watch, daemon=True).start()
    start = time.thread_time()
    work(stage, overrides)
    finished.set()
    return time.thread_time() - start, *peaks.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[500_000, 5_000_000])
    parser.add_argument("--tokens", type=int, default=25, help="in an average sentence")
    arguments = parser.parse_args()
    table("Pairs", "Process", "CPU seconds", "Peak resident, MiB", "Peak private, MiB")
    for count in arguments.pairs:
        with TemporaryDirectory() as scratch:
            os.environ["MGPU_CACHE"], files = scratch, [Path(scratch, side) for side in ("source", "target")]
            for seed, path in enumerate(files):
                write(path, count, arguments.tokens, seed)
            for stage in STAGES:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, *peaks = pool.submit(measure, stage, [setting("data.train", files)]).result()
                row(f"{count:,}", stage, f"{seconds:.1f}", *(peak // MIB for peak in peaks))


if __name__ == "__main__":
    main()
