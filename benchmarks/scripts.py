"""Unchanged Keras scripts under mgpu, beside plain Python and Horovod. Needs an otherwise idle machine.

Arguments choose among the parts: lstm_lm, cnn, tiny. The default is all.
"""

import subprocess
import sys
import tempfile

from runner import CORES, pinned, row, table
from speed import PEERS, PRECISIONS, peer

TOKENS = 64 * 32


def step_seconds(ranks: int | None, *arguments: str) -> float:
    """With plain Python if there are no `ranks`."""
    with tempfile.TemporaryDirectory() as scratch:
        launch = ["-m", "mgpu", "launch", "--cpus", ranks, PEERS / "stock.py", "--"]
        command = pinned(CORES, sys.executable, *(launch if ranks else [PEERS / "stock.py"]), *arguments)
        result = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return float(result.stdout.split()[-1])


def lstm_lm() -> None:
    table("lstm_lm, tokens/s", "mgpu, 2 ranks", "Horovod, fit", "Horovod, own loop", "x the faster")
    for precision in PRECISIONS:
        ours, ported = (TOKENS / step_seconds(2, "lstm_lm", precision, *port) for port in ([], ["horovod"]))
        looped = peer("keras_lm.py", "horovod", precision)
        row(precision, *map(round, (ours, ported, looped)), f"{ours / max(ported, looped):.2f}")


def beside_python(name: str) -> None:
    table(f"{name}, ms a step, round", "Plain Keras", "mgpu, 1 rank", "mgpu, 2 ranks")
    for number in range(1, 6):  # In turns, so that all see the same drift.
        row(number, *(f"{1e3 * step_seconds(ranks, name, 'float32'):.2f}" for ranks in (None, 1, 2)))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["lstm_lm", "cnn", "tiny"]:
        if part == "lstm_lm":
            lstm_lm()
        else:
            beside_python(part)
