"""The five reported out-of-memory cases, at their published sizes and batches, under a cap of 5 GiB.

Needs an otherwise idle machine. Arguments choose among the recipes. The default is all. With --float32, it
gives only their float32 speed, on one core and on two ranks.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import Queue

import numpy as np

from mgpu.data import audio
from mgpu.data.prepared import prepare
from mgpu.models.deepspeech.features import RATE
from mgpu.models.deepspeech.manifest import clips
from mgpu.recipe.load import find, load
from runner import CORES, DATA, EUROPARL, EUROPARL_EPOCH, MIB, Run, launch, mgpu, row, setting, table
from speed import WMT17_FLOPS_PER_TOKEN, peak


@dataclass(frozen=True)
class Case:
    recipe: str
    sets: list[str]
    steps: int
    """The second half is timed."""
    multiplications: float
    """Of a forward pass, for each token. Only those that mgpu needs: no padding, and nothing done twice."""
    generate: list[object]
    text: str = ""

    def run(self, cores: list[int], *sets: str, out: Path | None = None) -> Run:
        flags = ("--cpus", len(cores), "--memory", "5GiB")
        return launch(self.recipe, [*self.sets, *sets], self.steps, *flags, cores=cores, out=out)

    def speed(self, run: Run) -> float:
        return run.tokens_per_second(skip=self.steps // 2)

    def share(self, speed: float, top: float) -> str:
        return f"{6e-9 * speed * self.multiplications / top:.0%} of {top:.0f}"


def long_clips(folder: Path) -> tuple[Path, int]:
    """24 clips of 34 s, each of whole read sentences and then silence, and the characters in them."""
    sentences = [(audio.read(c.audio, RATE), c.transcript) for c in clips([DATA / "ljspeech" / "train.csv"])]
    texts = []
    for number in range(24):
        turned = sentences[number:] + sentences[:number]
        ends = np.cumsum([len(samples) for samples, _ in turned])
        sounds, words = zip(*turned[: ends.searchsorted(34 * RATE)], strict=True)
        sound = np.concatenate(sounds)
        audio.write(folder / f"{number}.wav", np.pad(sound, (0, 34 * RATE - len(sound))), RATE)
        texts.append(" ".join(words))
    lines = ["wav_filename,transcript", *(f"{number}.wav,{text}" for number, text in enumerate(texts))]
    (folder / "long.csv").write_text("\n".join(lines))
    return folder / "long.csv", sum(map(len, texts))


def cases(folder: Path) -> Iterator[Case]:
    times = [1024 - 2**block + 1 for block in range(1, 11)]  # That reach the one scored sample.
    yield Case(
        "wavenet",
        [
            setting("data.train", DATA / "music_wav" / "train"),
            *["model.share_skip_weights=true", "data.fragment_length=1024", "data.fragment_stride=2045"],
            "train.batch_size=64",
        ],
        4,
        (1024 * 2 + sum(times) * 5 + 11) * 256**2,
        ["--output-dir", folder],
    )
    # The bar encoder and the decoders at each step, and for each bar all that depends only on the bar.
    bar = 25_165_824 + 12_587_008 + 3 * 2 * 1024 * 4096
    step = 2 * (692 + 1024) * 4096 + (3 * 3 * 1024 + 692) * 4096 + 692 * 1024
    music = [setting("data.train", DATA / "midi_trios" / "train"), "data.max_tensors_per_notesequence=null"]
    yield Case("musicvae_trio", music, 2, (step + bar / 16) / 3, ["--output-dir", folder])
    talk = "".join(f"Is point {number} in the record?\n" for number in range(5))
    yield Case("chatbot_rnn", [setting("data.train", DATA / "scotus")], 6, 54_124_500, [], talk)
    manifest, characters = long_clips(folder)
    per_character = 47_208_448 * 24 * 1699 / characters
    yield Case(
        "deepspeech", [setting("data.train", manifest)], 2, per_character, [DATA / "ljspeech" / "train.csv"]
    )
    with (DATA / "multi30k" / "val.tok.en").open() as file:
        text = "".join(itertools.islice(file, 5))
    yield Case("nematus_wmt17", EUROPARL, 2 * EUROPARL_EPOCH, WMT17_FLOPS_PER_TOKEN / 6, [], text)


def on_one_core(chosen: list[Case], *sets: str) -> list[Run]:
    """Two at a time, the last first."""
    idle: Queue[int] = Queue()
    for core in CORES:
        idle.put(core)

    def alone(case: Case) -> Run:
        run = case.run([core := idle.get()], *sets)
        idle.put(core)
        return run

    with ThreadPoolExecutor(len(CORES)) as pool:
        return list(pool.map(alone, chosen[::-1]))[::-1]


def prepared(case: Case) -> float:
    start = time.perf_counter()
    prepare(load(find(case.recipe), case.sets).task())
    return time.perf_counter() - start


def efficiency(chosen: list[Case]) -> None:
    before, runs = peak("float32", CORES), on_one_core(chosen, "train.precision=float32")
    top = max(before, peak("float32", CORES)) / len(CORES)
    columns = ("Tokens/s", "Of peak", "Peak, MiB", "Predicted", "Layout")
    table("Float32: 1 core, then 2 ranks", *columns, *columns, "Gain", "Waiting for input")

    def cells(case: Case, run: Run, top: float) -> list[object]:
        speed, peaks = case.speed(run), (max(x) // MIB for x in (run.peaks, run.plan["peak_bytes"]))
        return [f"{speed:.1f}", case.share(speed, top), *peaks, run.layout + ", retried" * run.retried]

    for case, single in zip(chosen, runs, strict=True):
        double = case.run(CORES, "train.precision=float32")
        row(
            case.recipe,
            *cells(case, single, top),
            *cells(case, double, max(top * len(CORES), peak("float32", CORES))),
            f"{case.speed(double) / case.speed(single):.2f}",
            f"{max(single.input_share, double.input_share):.3%}",
        )


def main(folder: Path, chosen: list[Case]) -> None:
    preparations, singles = [prepared(case) for case in chosen], on_one_core(chosen)
    columns = ("Peak, MiB", "Predicted", "Tokens/s", "Layout")
    table("", *columns, *columns, "Float32 tokens/s", "Of peak", "Preparation, s", "Generation, s", "Output")
    for case, single, preparation in zip(chosen, singles, preparations, strict=True):
        double, before = case.run(CORES, out=folder / case.recipe), peak("float32", CORES)
        exact = case.speed(case.run(CORES, "train.precision=float32"))
        top, start = max(before, peak("float32", CORES)), time.perf_counter()
        command = mgpu("generate", str(folder / case.recipe), [], *case.generate)
        output = subprocess.run(command, input=case.text, capture_output=True, text=True, check=True).stdout
        cells = [
            (
                max(run.peaks) // MIB,
                max(run.plan["peak_bytes"]) // MIB,
                f"{case.speed(run):.1f}",
                run.layout + ", retried" * run.retried,
            )
            for run in (single, double)
        ]
        row(
            case.recipe,
            *itertools.chain(*cells),
            f"{exact:.1f}",
            case.share(exact, top),
            f"{preparation:.1f}",
            f"{time.perf_counter() - start:.1f}",
            f"{len(output.splitlines())} lines, {len(output.split())} words, {len(output)} characters",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MGPU_CACHE"] = scratch
        named = set(sys.argv[1:]) - {"--float32"}
        chosen = [case for case in cases(Path(scratch)) if case.recipe in (named or [case.recipe])]
        if "--float32" in sys.argv:
            efficiency(chosen)
        else:
            main(Path(scratch), chosen)
