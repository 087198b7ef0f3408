"""The planner's predictions against real runs. Needs an otherwise idle machine.

The argument seeds the third of the cases that is drawn at random.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

from runner import CORES, EUROPARL, EUROPARL_EPOCH, MIB, Run, launch, mgpu, row, table


@dataclass(frozen=True)
class Model:
    name: str
    recipe: str
    sets: list[str]


def nematus(width: int, depth: int, words: int, precision: str) -> Model:
    sizes = {
        "state_size": width,
        "embedding_size": width // 2,
        "source_vocab_size": words,
        "target_vocab_size": words,
    }
    sizes |= {"rnn_enc_transition_depth": depth, "rnn_dec_base_transition_depth": 2 * depth}
    sets = [
        *EUROPARL,
        *(f"model.{key}={value}" for key, value in sizes.items()),
        f"train.precision={precision}",
    ]
    return Model(f"nematus {width}, depth {depth}, {words} words, {precision}", "nematus_wmt17", sets)


def lstm_lm(width: int, layers: int, words: int, batch: int, precision: str) -> Model:
    sizes = {"state_size": width, "embedding_size": width, "num_layers": layers, "vocab_size": words}
    sets = [*(f"model.{key}={value}" for key, value in sizes.items()), f"train.batch_size={batch}"]
    return Model(
        f"lstm_lm {layers} x {width}, {words} words, batch {batch}, {precision}",
        "lstm_lm",
        [*sets, f"train.precision={precision}"],
    )


def other(recipe: str, width: int, batch: int, precision: str) -> Model:
    """On its built-in sample."""
    sizes = {
        "chatbot_rnn": [f"model.rnn_size={width}"],
        "deepspeech": [f"model.n_hidden={width}"],
        "wavenet": [f"model.nb_filters={width // 8}"],
        "musicvae_trio": [
            f"model.enc_rnn_size=[{width // 4}]",
            f"model.dec_rnn_size=[{width // 4},{width // 4}]",
        ],
    }[recipe]
    name = f"{recipe} {sizes[0].partition('=')[2]}, batch {batch}, {precision}"
    return Model(name, recipe, [*sizes, f"train.batch_size={batch}", f"train.precision={precision}"])


EPOCHS = {"nematus_wmt17": EUROPARL_EPOCH, "deepspeech": 4}
"""Steps, of the recipes whose batches differ in length."""
TRANSLATOR = nematus(256, 1, 12000, "bfloat16")
WIDE = lstm_lm(512, 2, 20000, 64, "float32")
DEEP = lstm_lm(640, 6, 2000, 32, "bfloat16")
LAYOUTS = ["data=2 vocab=1", "data=2 vocab=2", "stages=2 split=rows"]
LEAN = "recompute=block loss_chunk=64 microbatches=16"


class Cases:
    def __init__(self) -> None:
        self.memory: list[float] = []
        self.time: list[float] = []
        self.retried = self.count = 0

    def run(self, model: Model, ranks: int, pins: str = "", cap: int | None = None) -> tuple[Run, float]:
        """Returns the run and its mean step, over an epoch or the median of equal steps."""
        flags = ["--cpus", ranks, *(["--memory", f"{cap}MiB"] if cap else [])]
        sets = [*model.sets, *(f"parallel.{pin}" for pin in pins.split())]
        epoch = EPOCHS.get(model.recipe, 0)
        run = launch(model.recipe, sets, 2 * epoch or 8, *flags, cores=CORES[:ranks])
        seconds = [step["seconds"] for step in run.steps]
        measured = statistics.mean(seconds[epoch:]) if epoch else statistics.median(seconds[2:])
        ratios = [predicted / peak for predicted, peak in zip(run.plan["peak_bytes"], run.peaks, strict=True)]
        self.memory += ratios
        self.retried, self.count = self.retried + run.retried, self.count + 1
        timed = ranks <= len(CORES)
        self.time += [run.plan["step_seconds"] / measured] * timed
        shown = " ".join(f"{ratio:.2f}" for ratio in ratios)
        times = [f"{measured:.3f}", f"{self.time[-1]:.2f}"] if timed else ["", ""]
        row(
            model.name,
            cap or "",
            pins,
            run.layout,
            f"{max(run.peaks) / MIB:.0f}",
            shown,
            *times,
            "retried" * run.retried,
        )
        return run, measured


def fixed(cases: Cases) -> list[str]:
    verdicts = []
    for model in (TRANSLATOR, WIDE, DEEP):
        pinned = [*LAYOUTS, *["stages=2 split=time"] * (model.recipe == "lstm_lm")]
        tried = [cases.run(model, 2, pins) for pins in pinned]
        chosen = json.loads(
            subprocess.run(
                mgpu("plan", model.recipe, model.sets, "--cpus", 2, "--json"), capture_output=True
            ).stdout
        )
        own = next(
            s for run, s in tried if all(run.plan[key] == chosen[key] for key in ("layout", "along_time"))
        )
        verdicts.append(f"{model.name}: chosen / fastest layout's time {own / min(s for _, s in tried):.2f}")
    for model, by_hand in (
        (TRANSLATOR, ["data=2 vocab=2"]),
        (WIDE, ["data=2 vocab=2", "stages=2"]),
        (DEEP, ["stages=2 split=rows"]),
    ):
        # No cap below a run's peak can hold it, so this is at most 15% above the smallest that works.
        least = min(max(cases.run(model, 2, f"{pins} {LEAN}")[0].peaks) for pins in by_hand)
        try:
            cases.run(model, 2, cap=int(1.15 * least / MIB))
            verdicts.append(f"{model.name}: trains under 1.15x the leanest hand-picked peak")
        except RuntimeError:
            verdicts.append(f"{model.name}: REFUSED under 1.15x the leanest hand-picked peak")
    cases.run(other("deepspeech", 768, 24, "bfloat16"), 1, "recompute=time")
    cases.run(other("wavenet", 768, 32, "float32"), 2)
    return verdicts


def drawn(cases: Cases, seed: int) -> None:
    chance = random.Random(seed)
    pick = chance.choice
    for _ in range(10):
        precision, ranks = pick(["float32", "bfloat16"]), pick([1, 2, 2, 2, 3, 4])
        kind = pick(
            [
                "nematus",
                "nematus",
                "lstm_lm",
                "lstm_lm",
                "chatbot_rnn",
                "deepspeech",
                "wavenet",
                "musicvae_trio",
            ]
        )
        if kind not in ("nematus", "lstm_lm"):
            model = other(
                kind, pick([512, 640, 768, 1024]), 24 if kind in EPOCHS else pick([16, 24, 48]), precision
            )
        elif kind == "nematus":
            model = nematus(pick([128, 192, 320]), pick([1, 2]), chance.randrange(4000, 30000), precision)
        else:
            sizes = (
                pick([300, 384, 512, 768, 1024]),
                pick([1, 2, 3, 4]),
                chance.randrange(2000, 40000),
                pick([16, 24, 48, 80]),
            )
            model = lstm_lm(*sizes, precision)
        pins = pick(["", "stages=1", "stages=1 vocab=1", f"stages={min(ranks, 3 if ranks == 3 else 2)}"])
        sets = [*model.sets, *(f"parallel.{pin}" for pin in pins.split())]
        free = json.loads(
            subprocess.run(
                mgpu("plan", model.recipe, sets, "--cpus", ranks, "--json"), capture_output=True
            ).stdout
        )
        stage = max(free["stage_memory"], key=lambda stage: sum(stage.values()))
        flexible = stage["activations"] + stage["buffers"]
        cap = int((sum(stage.values()) - chance.uniform(-0.2, 0.4) * flexible) / MIB)
        try:
            cases.run(model, ranks, pins, cap)
        except RuntimeError as error:
            if "does not fit" not in str(error):
                raise
            cases.run(model, ranks, pins)


def latency() -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            start, command = (
                time.perf_counter(),
                mgpu("plan", "nematus_wmt17", [], "--instance", "p2.8xlarge"),
            )
            subprocess.run(command, env=os.environ | {"MGPU_CACHE": cache}, capture_output=True, check=True)
            seconds.append(time.perf_counter() - start)
    return seconds


def main(seed: int) -> None:
    cases = Cases()
    table(
        "Model",
        "Cap",
        "Pins",
        "Layout",
        "Peak, MiB",
        "Predicted / measured peak",
        "Step, s",
        "Predicted / measured step",
        "",
    )
    verdicts = fixed(cases)
    drawn(cases, seed)
    errors = [abs(ratio - 1) for ratio in cases.time]
    print(f"\n{cases.count} runs, of which {cases.retried} ran out of memory")
    print(
        "Predicted / measured peak:",
        *(f"{f.__name__} {f(cases.memory):.3f}" for f in (min, statistics.median, max)),
    )
    print(f"Error of the step time: median {statistics.median(errors):.0%}, most {max(errors):.0%}")
    print(*verdicts, sep="\n")
    print("Planning for p2.8xlarge: {:.1f} s, then {:.2f} s from the cache".format(*latency()))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
