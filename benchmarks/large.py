"""Models that are larger than a device: how large they get, and what sharding their weights costs.

`growth` finds the deepest Transformer that the planner accepts on 1, 4 and 8 devices, and trains it.
`billion` compares a plan for an instance with launches. Run it on four T4s, or on four null ones.
`speed [SCRIPT]` needs PyTorch and an otherwise idle machine. The script takes a precision, and ends its
output with a number and "tokens/s".
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from runner import CORES, MIB, launch, mgpu, pinned, row, table
from speed import PEERS, PRECISIONS, peer

RECIPE = str(Path(__file__).parents[1] / "examples" / "transformer" / "recipe.yaml")
WIDTH, CAP = 512, 512 * MIB
LAYER_BYTES = 16 * 12 * WIDTH**2
"""A layer's weights, with their gradients and Adam's moments."""


def settings(depth: int) -> list[str]:
    batch = ["train.batch_size=16", "data.length=64", "train.precision=float32", "parallel.offload=none"]
    return [f"model.width={WIDTH}", f"model.depth={depth}", *batch]


def deepest(devices: int) -> int:
    """Steps down from what the devices' memory could hold, by as many layers as a plan needs too much."""
    depth = devices * CAP // LAYER_BYTES
    while True:
        command = mgpu("plan", RECIPE, settings(depth), "--cpus", devices, "--memory", CAP, "--json")
        plan = json.loads(subprocess.run(command, capture_output=True).stdout)
        if plan["fits"]:
            return depth
        depth -= max(int(0.7 * devices * (plan["needed_bytes"] - CAP) / LAYER_BYTES), 1)


def growth() -> None:
    table("Devices", "Layers", "Parameters", "x one device", "Layout", "Peak", "Predicted", "Retried")
    alone = 0
    for devices in (1, 4, 8):
        depth = deepest(devices)
        run = launch(RECIPE, settings(depth), 2, "--cpus", devices, "--memory", CAP)
        count = run.plan["parameters"]
        alone = alone or count
        peaks = (f"{max(figures) / MIB:.0f} MiB" for figures in (run.peaks, run.plan["peak_bytes"]))
        row(devices, depth, f"{count:,}", f"{count / alone:.2f}", run.layout, *peaks, run.retried)


def billion() -> None:
    model = ["model.width=2048", "model.depth=20", "train.batch_size=16", "data.length=512"]
    table("Parameters", "Layout", "Peak", "Planned for g4dn.12xlarge", "Planned / peak")
    for pins in ([], ["parallel.shard=weights", "parallel.stages=1"]):
        command = mgpu("plan", RECIPE, [*model, *pins], "--instance", "g4dn.12xlarge", "--json")
        planned = max(json.loads(subprocess.run(command, capture_output=True).stdout)["peak_bytes"])
        run = launch(RECIPE, [*model, *pins], 3, "--gpus", 4)
        peaks = (f"{figure / MIB:.0f} MiB" for figure in (max(run.peaks), planned))
        row(f"{run.plan['parameters']:,}", run.layout, *peaks, f"{planned / max(run.peaks):.2f}")


def tokens_per_second(script: Path, precision: str, shard: str) -> float:
    flags = ["--cpus", 2, "--layout", "data=2", "--set", f"parallel.shard={shard}"]
    command = pinned(CORES, sys.executable, "-m", "mgpu", "launch", *flags, script, "--", precision)
    with tempfile.TemporaryDirectory() as scratch:
        result = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return float(result.stdout.split()[-2])


def speed(script: str | Path = PEERS / "stock_transformer.py") -> None:
    table("Tokens/s on 2 ranks", "Sharded weights", "Unsharded", "FSDP2", "FSDP2, 16-bit output layer")
    for precision in PRECISIONS:
        ours = [tokens_per_second(Path(script).resolve(), precision, x) for x in ("weights", "optimizer")]
        ways = ["same"] if precision == "float32" else ["same", "fastest"]
        row(precision, *map(round, [*ours, *(peer("torch_transformer.py", way, precision) for way in ways)]))


if __name__ == "__main__":
    {"growth": growth, "billion": billion, "speed": speed}[sys.argv[1]](*sys.argv[2:])
