"""`mgpu launch`: checks everything that can be checked, plans, and runs the ranks until they finish."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mgpu.cli import plan, resume
from mgpu.cli.console import prepared, say, say_data
from mgpu.cli.options import Options
from mgpu.cli.view import View
from mgpu.cluster import slurm
from mgpu.cluster.restarts import Origin, Restarts
from mgpu.cluster.supervisor import Stopped, handling_signals, supervise
from mgpu.cluster.watchdog import hang_seconds
from mgpu.compat.versions import require_working_nccl
from mgpu.errors import InputError
from mgpu.files import cache_folder, filling, write_whole, writing
from mgpu.frontends.python import Program
from mgpu.frontends.recipe.course import Course
from mgpu.frontends.recipe.workload import RecipeWorkload
from mgpu.plan.planner import Planner
from mgpu.run.folder import RunFolder
from mgpu.units import size
from mgpu.worker.job import Job


def choose_transport(asked: str, gpus: bool, ranks: int) -> str:
    own = "nccl" if gpus else "mpi"
    if asked not in ("auto", own, "horovod"):
        raise InputError(
            f"--transport {asked} does not work on {'GPUs' if gpus else 'CPU ranks'}. Use {own}."
        )
    if asked == "horovod" and not find_spec("horovod"):
        raise InputError("Horovod is not installed. Build it with `mgpu doctor --install-horovod`.")
    if asked != "horovod" and gpus and ranks > 1:
        if not find_spec("nccl"):
            raise InputError(
                "NCCL's bindings are missing. Install them with `pip install '.[cuda]'` in mgpu's folder."
            )
        require_working_nccl()
    return own if asked == "auto" else asked


def _stop(number: int, _: object) -> None:
    raise Stopped(number, ".")


def run_folder(source: str | Program, out: Path | None) -> RunFolder:
    """The `source` is a recipe or a script."""
    return RunFolder(out or Path("runs", source.name if isinstance(source, Program) else Path(source).stem))


def requeue_if_due(stop: Stopped, advanced: bool) -> None:
    """Ends the process, if its Slurm job goes back into the queue. `advanced` is as for `due_again`."""
    with handling_signals(lambda *_: None):  # Requeueing ends the job, with SIGTERM.
        if job := slurm.due_again(stop.number, advanced):
            say(f"{stop} Requeueing job {job}.", "yellow")
            slurm.ask("scontrol", "requeue", job)
            sys.exit(stop.exit_status)


@handling_signals(_stop)
def launch(options: Options, steps: int | None, out: Path | None, transport: str, dry_run: bool) -> None:
    run = run_folder(options.recipe, out)
    before = run.checkpoints.steps()[-1:]
    try:
        _launch(options, run, steps, transport, dry_run)
    except Stopped as stop:
        requeue_if_due(stop, advanced=run.checkpoints.steps()[-1:] > before)
        raise


def _launch(options: Options, run: RunFolder, steps: int | None, transport: str, dry_run: bool) -> None:
    resolved, patience = options.resolve(run), hang_seconds()
    devices, hardware, words = options.devices()
    transport = choose_transport(transport, hardware.gpu is not None, len(devices))
    data = prepared(resolved.recipe, run.path)
    start = resume.start(run, resolved, data)
    planner = Planner(RecipeWorkload(start.recipe, data), hardware)
    with filling(cache_folder()):
        report = plan.make(planner)
    plan.require_fit(report)
    say_data(start.recipe, data)
    if dry_run:
        _say_all(start.notes)
        plan.show(report, words)
        return

    with run.claimed():
        _say_all(run.checkpoints.set_aside_damaged())
        start = resume.start(run, resolved, data)  # Another launch may have used the folder meanwhile.
        progress = start.progress
        _say_all(start.notes)
        if progress and (reason := Course.of(start.recipe, data.folder, steps).ending(progress)):
            say("There is nothing to train, so the run stays as it is.", "yellow")
            _say_finished(run, reason, progress.step)
            return
        say(f"Devices: {words}")
        say(f"Run: {run.path}" + (f", resuming after step {progress.step}" if progress else ""))
        job = Job(
            run=run.path,
            data=data.folder,
            devices=devices,
            transport=transport,
            steps=steps,
            profile=options.profile,
            hang_seconds=patience,
        )
        restarts = Restarts(
            job,
            hardware,
            options.min_devices,
            lambda text: say(text, "yellow"),
            progress.step if progress else 0,
        )
        restarts.follow(planner, report)
        seen: set[str] = set()
        with run.recording(start.recipe, data, start.marker, lambda: bool(seen & {"step", "validation"})):
            end = _train(restarts, run, seen)
    _say_finished(run, end["reason"], end["step"])


def _say_finished(run: RunFolder, reason: str, step: int) -> None:
    early = ": validation stopped improving" if reason == "no improvement" else ""
    say(f"Finished at step {step}{early}. Checkpoints are in {run.checkpoints.folder}.", "green")


def _say_all(warnings: list[str]) -> None:
    for warning in warnings:
        say(warning, "yellow")


def _train(restarts: Restarts, run: RunFolder, seen: set[str]) -> dict[str, Any]:
    """Adds the kind of each event to `seen`."""

    def origin() -> Origin:
        run.require_checkpoints()
        _say_all(run.checkpoints.set_aside_damaged())
        steps = run.checkpoints.steps()
        return Origin(steps[-1], f"the checkpoint of step {steps[-1]}") if steps else Origin(0, "the start")

    def attempt() -> dict[str, Any]:
        report = restarts.report
        assert report is not None
        say(f"Plan: {plan.summary(report)}; up to {size(max(report.peak_bytes))} a device")
        if report is first and not seen:
            plan.say_gain(report)
        run.require_checkpoints()
        job = restarts.job.with_memory(report.memory_limit)
        with writing(job.run):
            write_whole(job.run / "plan.json", report.model_dump_json(indent=1))
        with View(job.devices, seen) as view:
            return supervise(job, view.show)

    first = restarts.report
    return restarts.run(attempt, origin)
