"""`mgpu doctor --gpus N`: shows that N devices move the right values, and train as one does."""

import json
import math
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from rich.console import Console

from mgpu.cluster import devices, local_mpirun
from mgpu.cluster.remote import PYTHON
from mgpu.errors import MgpuError
from mgpu.units import GIB
from mgpu.worker.job import Device

_MEMORY = GIB
_STEPS = 8
_TOLERANCE = 1e-4
_TRANSFER_SECONDS, _TRAINING_SECONDS = 180, 600
_MODEL = [
    "model.vocab_size=500",
    "model.embedding_size=32",
    "model.state_size=32",
    "model.dropout=0.1",
    "data.seq_length=8",
    "train.learning_rate=0.02",
    "train.precision=float32",
]
_NCCL_HINT = (
    "NCCL_DEBUG=INFO logs more. If NCCL_P2P_DISABLE=1 helps, the machine's PCIe ACS or IOMMU settings "
    "block direct transfers."
)


def _transfers(found: list[Device], transport: str, log: Path, results: Console) -> None:
    hint = f"The log is {log}. {_NCCL_HINT if found[0].gpu else ''}".strip()
    described = json.dumps([device.model_dump(mode="json") for device in found])
    arguments = ["-m", "mgpu.doctor.selftest", transport, described]
    try:
        ended = local_mpirun.run(len(found), bool(found[0].gpu), arguments, _TRANSFER_SECONDS)
    except subprocess.TimeoutExpired as error:
        log.write_bytes((error.stdout or b"") + (error.stderr or b""))
        raise MgpuError(f"Transfers over {transport} did not end in {_TRANSFER_SECONDS} s. {hint}") from None
    log.write_text(ended.stdout + ended.stderr)
    wrong = False
    for report in (json.loads(line) for line in ended.stdout.splitlines() if line.startswith("{")):
        if "failure" in report:
            raise MgpuError(f"{report['failure']}\n{hint}")
        verdict = f"WRONG on ranks {report['wrong']}" if report["wrong"] else "right"
        results.print(f"  {report['operation']:22}{report['rate'] / 1e9:7.2f} GB/s  {verdict}")
        wrong |= bool(report["wrong"])
    if wrong or ended.returncode:
        raise MgpuError(f"Transfers over {transport} {'gave wrong values' if wrong else 'failed'}. {hint}")


def _losses(run: Path, batch: int, *options: str) -> list[float]:
    """Trains by the command that users run, so that the launcher and a checkpoint are tried too."""
    command = [*PYTHON, "mgpu", "launch", "lstm_lm", *options, f"--out={run}"]
    command += [f"--steps={_STEPS}", f"--memory={_MEMORY}B", f"--set=train.batch_size={batch}"]
    command += [f"--set={key}" for key in _MODEL]
    try:
        ended = subprocess.run(
            command,
            env=local_mpirun.on_this_host(os.environ),
            capture_output=True,
            errors="replace",
            timeout=_TRAINING_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise MgpuError(f"Training did not end in {_TRAINING_SECONDS} s. Its logs are in {run}.") from None
    if ended.returncode:
        raise MgpuError(f"Training with {' '.join(options)} failed:\n{ended.stderr.strip()}")
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


def compare(found: list[float], expected: list[float]) -> float:
    """The largest relative difference, which is infinite if a loss is missing or not a number."""
    if len(found) != len(expected) or not all(map(math.isfinite, found + expected)):
        return math.inf
    return max(abs(one / other - 1) for one, other in zip(found, expected, strict=True))


def _training(flag: str, count: int, transport: str, folder: Path, results: Console) -> None:
    stages = 2 if count > 2 and count % 2 == 0 else 1
    layout, batch = f"data={count // stages},stages={stages},vocab={count // stages}", max(32, 4 * count)
    # A single GPU has only the CPU to be compared with.
    expected = _losses(folder / "one", batch, f"{flag if count > 1 else '--cpus'}=1")
    options = f"{flag}={count}", f"--layout={layout}", f"--transport={transport}"
    found = _losses(folder / "all", batch, *options)
    difference = compare(found, expected)
    results.print(
        f"  {layout}: loss {found[0]:.4f} to {found[-1]:.4f} in {_STEPS} steps, "
        f"within {difference:.1e} of {'one device' if count > 1 else 'one CPU rank'}",
        soft_wrap=True,
    )
    if difference > _TOLERANCE:
        raise MgpuError(f"The losses differ by more than {_TOLERANCE:.0e}. Both runs are in {folder}.")


def take_devices(count: int, gpus: bool) -> list[Device]:
    if gpus:
        return devices.gpu_devices(devices.take_gpus(count), _MEMORY)
    return devices.cpu_devices(count, _MEMORY)


def prove(found: list[Device], transport: str, results: Console, messages: Console) -> None:
    count, gpus = len(found), bool(found[0].gpu)
    folder = Path(tempfile.mkdtemp(prefix="mgpu-doctor-"))  # Kept after a failure, for its logs.
    if count > 1:
        results.print(f"\nTransfers among {count} ranks over {transport}")
        with messages.status("Starting the ranks"):
            _transfers(found, transport, folder / "transfers.log", results)
    results.print("\nTraining")
    with messages.status("Training a small language model twice"):
        _training("--gpus" if gpus else "--cpus", count, transport, folder, results)
    shutil.rmtree(folder)
    results.print("\nAll checks passed.", style="green")
