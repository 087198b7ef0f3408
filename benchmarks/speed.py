"""Speed on two cores, beside the peers and the matrix-multiply peak. Needs an otherwise idle machine.

Arguments choose among the parts: wmt17, lstm_lm, pipeline. The default is all.
"""

import statistics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from mgpu.cluster.devices import cpu_has_bfloat16
from mgpu.cluster.mpi import environment, mpirun
from runner import CORES, EUROPARL, EUROPARL_EPOCH, Run, launch, pinned, row, table

PEERS = Path(__file__).with_name("peers")
PRECISIONS = ("bfloat16", "float32") if cpu_has_bfloat16() else ("float32",)
WMT17_FLOPS_PER_TOKEN = 646e6
ORIGINAL_SHARE_OF_PEAK = 0.41
"""Of the original Nematus, which needs an older TensorFlow and is not run here."""


def peak(precision: str, cores: list[int]) -> float:
    """GFLOP/s with these cores all busy at once."""
    commands = [pinned([core], sys.executable, PEERS / "matmul.py", precision) for core in cores]
    processes = [subprocess.Popen(c, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for c in commands]
    return sum(float(process.communicate()[0]) for process in processes)


def peer(script: str, tool: str, precision: str) -> float:
    """In a network namespace, because TensorFlow's server listens on every interface."""
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = pinned(CORES, *isolated, *mpirun(2, sys.executable, str(PEERS / script), tool, precision))
    return float(
        subprocess.run(command, env=environment(), capture_output=True, text=True, check=True).stdout
    )


def typical(run: Run) -> float:
    """Tokens/s of equal steps, by the peers' rule: the median after the first two."""
    return run.steps[0]["tokens"] / statistics.median(step["seconds"] for step in run.steps[2:])


def wmt17_row(name: str, precision: str, ranks: int, cores: list[int], one_core: float = 0) -> float:
    """Speed is that of the second epoch, when nothing is left to compile. A shared machine's peak drifts,
    so it is taken just before and after, and the higher one counts."""
    sets, before = [*EUROPARL, f"train.precision={precision}"], peak("float32", CORES)
    run = launch("nematus_wmt17", sets, 2 * EUROPARL_EPOCH, "--cpus", ranks, cores=cores, cold=True)
    speed, top = run.tokens_per_second(skip=EUROPARL_EPOCH), max(before, peak("float32", CORES))
    share = speed * WMT17_FLOPS_PER_TOKEN / 1e9 / top
    ratios = (f"{ratio:.2f}" for ratio in (share / ORIGINAL_SHARE_OF_PEAK, speed / (one_core or speed)))
    row(
        f"{precision}, {name}",
        run.layout,
        round(speed),
        f"{share:.0%} of {top:.0f}",
        *ratios,
        f"{run.first_step_seconds:.0f} s",
    )
    return speed


def wmt17() -> None:
    table("WMT17", "Layout", "Tokens/s", "Of float32 peak", "x original", "x one core", "First step")
    for precision in PRECISIONS:
        one_core = wmt17_row("1 rank, 1 core", precision, 1, CORES[:1])
        wmt17_row("2 ranks", precision, 2, CORES, one_core)
        if precision == PRECISIONS[0]:
            wmt17_row("1 rank, 2 cores", precision, 1, CORES, one_core)


def lstm_lm() -> None:
    table("lstm_lm, tokens/s", *PRECISIONS)
    for name, flags, cores in (
        ("mgpu, 1 rank, 1 core", [], CORES[:1]),
        ("mgpu, 2 ranks", ["--cpus", 2], CORES),
    ):
        runs = [launch("lstm_lm", [f"train.precision={p}"], 8, *flags, cores=cores) for p in PRECISIONS]
        row(name, *(f"{typical(run):.0f}" for run in runs))
    for name, script, tool, package in (
        ("Keras + MultiWorkerMirroredStrategy", "keras_lm.py", "mirrored", "keras"),
        ("Keras + Horovod", "keras_lm.py", "horovod", "horovod"),
        ("PyTorch DDP", "torch_lm.py", "ddp", "torch"),
    ):
        row(
            name,
            *(
                f"{peer(script, tool, p):.0f}" if find_spec(package) else f"needs {package}"
                for p in PRECISIONS
            ),
        )


def pipeline() -> None:
    deep = ["model.num_layers=8", "model.embedding_size=1024", "model.vocab_size=1000", "data.seq_length=64"]
    table("Deep lstm_lm, round", "1 core, tokens/s", "2 stages", "Gain", "Layout")
    for number in (1, 2, 3):  # In turns, so that both sides see the same drift.
        one = launch("lstm_lm", deep, 5, cores=CORES[:1])
        two = launch("lstm_lm", deep, 5, "--cpus", 2, "--layout", "stages=2")
        row(
            number, round(typical(one)), round(typical(two)), f"{typical(two) / typical(one):.2f}", two.layout
        )


def main(parts: list[str]) -> None:
    table("Matrix-multiply peak, GFLOP/s", "1 core", "2 cores")
    for precision in PRECISIONS:
        row(precision, round(peak(precision, CORES[:1])), round(peak(precision, CORES)))
    known = {"wmt17": wmt17, "lstm_lm": lstm_lm, "pipeline": pipeline}
    for part in parts or known:
        known[part]()


if __name__ == "__main__":
    main(sys.argv[1:])
