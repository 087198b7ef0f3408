"""Checking, before any rank starts, that every host sees the job as the launcher does."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from mgpu.cluster import probe
from mgpu.data.learnt import inherited_in
from mgpu.data.prepared import prepare
from mgpu.errors import InputError
from mgpu.files import digest, write_whole
from mgpu.frontends.python import Program
from mgpu.recipe.load import load
from mgpu.run.checkpoints import Checkpoints
from mgpu.worker.job import Job

_MARK = ".hosts"
_SHARE = "Put the run folder on a file system that all hosts share, at the same path."


def _scripts(job: Job) -> list[str] | None:
    """The user's files that the ranks run, which only Horovod's do. None for a recipe."""
    if job.script is None:
        return None
    program = Program.parse(job.script["words"])
    has_file = job.script["horovod"] and not program.is_module
    return [os.path.join(job.script["folder"], program.target)] if has_file else []


def _view(run: Path, scripts: list[str] | None) -> tuple[dict[str, Any], Path]:
    """What has to be the same everywhere, and the folder with this host's prepared data."""
    if scripts is not None:
        return {f"the script {script}": digest(Path(script)) for script in scripts}, run
    recipe = load(run / "recipe.yaml")
    task, start = recipe.task(), recipe.train.init_from
    data, steps = prepare(task, inherited_in(run / "data")), Checkpoints(run / "checkpoints").steps()
    modules = json.loads((run / "plan.json").read_bytes())["modules"]
    base_steps = Checkpoints(start / "checkpoints").steps() if start and not steps else None
    return {
        "the recipe": digest(run / "recipe.yaml"),
        **{f"the model's code in {name}": digest(Path(name)) for name in modules if os.path.isfile(name)},
        f"the data in {' or '.join(f'data.{key}' for key in recipe.data.files)}": data.digest,
        f"the checkpoints in {run}": steps,
        f"the checkpoints in {start}": base_steps,
    }, data.folder


def check(run: str, mark: str, scripts: list[str] | None, expected: dict[str, Any]) -> Path:
    """Runs on each other host. Returns its data folder."""
    # Listing a folder makes NFS forget what it had remembered of it.
    marks = [path for path in Path(run).glob(f"{_MARK}*") if path.name == _MARK]
    if not marks or marks[0].read_text() != mark:
        raise InputError(
            f"{run} is not the launcher's run folder, so its checkpoints are out of sight. {_SHARE}"
        )
    own, data = _view(Path(run), scripts)
    if differing := [name for name, value in expected.items() if own.get(name) != value]:
        raise InputError(
            f"this host and the launcher disagree on {' and on '.join(differing)}. Copy it again."
        )
    return data


def agreed(job: Job) -> Job:
    """The job, with each host's own data folder. Versions are compared whenever a host is asked anything."""
    routes = {device.host: device.route for device in job.devices if device.route}
    if not routes:
        return job
    scripts = _scripts(job)
    mark = secrets.token_hex(8)
    write_whole(job.run / _MARK, mark)
    try:
        question = str(job.run), mark, scripts, _view(job.run, scripts)[0]
        folders = probe.answers(routes, f"{__name__}:check", *question)
    finally:
        (job.run / _MARK).unlink()
    devices = [d.model_copy(update={"data": Path(folders[d.host])}) if d.route else d for d in job.devices]
    return job.model_copy(update={"devices": devices})
