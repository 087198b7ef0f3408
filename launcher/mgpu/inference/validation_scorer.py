"""Scores a checkpoint's outputs during training, for `train.validate_by` and `train.valid_script`.

Decoding needs the whole model in one place, which no device may have room for. So it runs as a process of
its own, in the host's memory and on the cores of all ranks, which are waiting.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from mgpu import limits
from mgpu.data.prepared import splits
from mgpu.errors import MgpuError
from mgpu.files import filling
from mgpu.run.folder import Saved
from mgpu.worker.device_setup import reserve, set_up_device
from mgpu.worker.job import Device, Job


def score_checkpoint(checkpoint: Path) -> dict[str, float]:
    command = [sys.executable, "-P", "-m", __name__, str(checkpoint)]
    # In a session of its own, it does not get the signal that asks the ranks to stop after their step.
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    if result.returncode:
        cause = result.stdout.strip() or f"Scoring failed. See {Job.from_environment().log(0)}."
        raise MgpuError(f"{cause} Launch again to resume from {checkpoint.name}.")
    return json.loads(result.stdout)


def _script_score(script: Path, outputs: list[str]) -> float:
    with (
        filling(Path(tempfile.gettempdir())),
        tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as file,
    ):
        print(*outputs, sep="\n", file=file, flush=True)
        result = subprocess.run([script, file.name], stdout=subprocess.PIPE, errors="replace")
    if result.returncode:
        raise MgpuError(f"train.valid_script {script} exited with status {result.returncode}.")
    try:
        if math.isfinite(score := float(result.stdout.split()[0])):
            return score
    except (IndexError, ValueError):
        pass
    raise MgpuError(f"train.valid_script {script} should print a score first, not {result.stdout[:80]!r}.")


def _scores(checkpoint: Path) -> dict[str, float]:
    job, saved = Job.from_environment(), Saved.open(checkpoint, trust=True)
    neighbours = [device for device in job.devices if device.host == job.devices[0].host]
    cores = sorted({core for device in neighbours for core in device.cores})
    host = Device(memory=limits.total_memory(), cores=cores, cpu_quota=limits.cpu_quota())
    set_up_device(host)
    reserve(host)
    from mgpu.inference.session import InferenceSession

    task, script = saved.recipe.task(), saved.recipe.train.valid_script
    examples = task.examples(job.data, "valid")
    assert examples is not None
    with splits(task) as files:
        scored = InferenceSession(saved).generator.score(files["valid"], examples, task.decoding())
    return scored.scores | ({"script": _script_score(script, scored.outputs)} if script else {})


def _main() -> NoReturn:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the model's own code prints goes to the log, and not into the answer.
    try:
        print(json.dumps(_scores(Path(sys.argv[1]))), file=answer, flush=True)
    except (MgpuError, OSError) as error:
        print(error, file=answer, flush=True)
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _main()
