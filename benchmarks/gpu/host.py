"""What a step costs the host, on null GPUs: counts, time, memory and compilation. See docs/gpu.md.

Arguments: any of `recipes`, `peer` and `wmt17`; all by default. No figure here is the speed of a GPU.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

_BENCHMARKS = Path(__file__).resolve().parents[1]
sys.path += [str(_BENCHMARKS), str(_BENCHMARKS.parent / "tests")]

import null_gpu  # noqa: E402
from gpu_probe import per_step, readings  # noqa: E402
from runner import EUROPARL, MIB, Run, launch, row, table  # noqa: E402

RECIPES = ["lstm_lm", "nematus_wmt17", "chatbot_rnn", "deepspeech", "wavenet", "musicvae_trio"]
_NO_PAUSES = ["train.validate_every=1000000", "train.checkpoint_every=1000000"]


@contextmanager
def machine(gpus: int) -> Iterator[null_gpu.Machine]:
    """Commands that start inside run on that many null A100s.

    Eight are smaller, since each rank's allocator takes a thirty-second of its GPU's size from the host.
    """
    with tempfile.TemporaryDirectory() as scratch:
        found = null_gpu.Machine(Path(scratch), gpus, mib=None if gpus < 8 else 10240, supplies=["gpu_probe"])
        with mock.patch.dict(os.environ, found.variables()):
            yield found


def train(recipe: str, keys: Sequence[str], steps: int, gpus: int) -> tuple[Run, list[dict]]:
    """The run, and each rank's readings."""
    with machine(gpus) as found:
        run = launch(recipe, [*keys, *_NO_PAUSES], steps, "--gpus", gpus)
        return run, [readings(found, rank) for rank in range(gpus)]


def milliseconds(run: Run) -> float:
    return 1000 * statistics.median(step["seconds"] for step in run.steps[len(run.steps) // 4 :])


def recipes() -> None:
    table("Recipe", "Copies in, back", "Launches", "Kernels", "Host ms", "Peak MiB", "Predicted")
    for recipe in RECIPES:
        run, (found,) = train(recipe, EUROPARL if recipe == "nematus_wmt17" else [], 100, 1)
        steps = [per_step(found, step, step + 1) for step in range(1, 20)]
        most = {name: max(step[name] for step in steps) for name in steps[0]}
        launches = sum(most[name] for name in ("kernels", "graphs", "within_device", "to_device", "to_host"))
        row(
            recipe,
            f"{most['to_device']:g}, {most['to_host']:g}",
            f"{launches:,.0f}",
            f"{most['kernels'] + most['graph_kernels']:,.0f}",
            f"{milliseconds(run):.1f}",
            f"{run.peaks[0] // MIB:,}",
            f"{run.plan['peak_bytes'][0] / run.peaks[0] - 1:+.0%}",
        )


def peer() -> None:
    with machine(1):
        command = [sys.executable, str(_BENCHMARKS / "peers" / "stock.py"), "lstm_lm", "bfloat16", "xla"]
        stock = 1000 * float(subprocess.run(command, capture_output=True, check=True).stdout)
    table("lstm_lm", "Host ms", "Of stock's", "Waits", "Transfers")
    row("stock Keras under XLA", f"{stock:.2f}", "", "", "")
    for gpus, pins in (
        (1, []),
        (2, ["parallel.data=2", "parallel.vocab=2"]),
        (2, ["parallel.data=2", "parallel.vocab=1"]),
    ):
        run, found = train("lstm_lm", pins, 1000, gpus)
        step, own = per_step(found[0], 100, 1000), milliseconds(run)
        row(run.layout, f"{own:.2f}", f"{own / stock:.2f}x", f"{step['waits']:g}", f"{step['transfers']:g}")


def wmt17() -> None:
    table(
        "GPUs",
        "Launch",
        "CPU s to compile or load, most of a rank",
        "All ranks",
        "Programs compiled",
        "Modules loaded after step 1",
        "Padding",
        "Host ms",
    )
    for gpus in (1, 8):
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, MGPU_CACHE=cache):
            programs = 0
            for name, steps in (("first", 2000), ("second", 20)):
                run, found = train("nematus_wmt17", EUROPARL, steps, gpus)
                before, programs = programs, len(list(Path(cache).glob("programs/*/*.pb")))
                seconds = [own[steps]["compile_seconds"] for own in found]
                tokens, positions = (sum(own[steps][key] for own in found) for key in ("tokens", "positions"))
                late = sum(own[steps]["modules"] - own[1]["modules"] for own in found)
                row(
                    run.layout,
                    name,
                    f"{max(seconds):.0f}",
                    f"{sum(seconds):.0f}",
                    programs - before,
                    late,
                    f"{1 - tokens / positions:.1%}",
                    f"{milliseconds(run):.1f}",
                )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (recipes, peer, wmt17)}
    for name in sys.argv[1:] or parts:
        parts[name]()
