"""`mgpu launch`: checks everything that can be checked, plans, and runs the ranks until they finish."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mgpu.cli import plan, resume
from mgpu.cli.console import prepared, say, say_data
from mgpu.cli.options import Options
from mgpu.cli.view import View
from mgpu.cluster import pool, slurm
from mgpu.cluster.supervisor import (
    OutOfMemory,
    OutOfMemoryInValidation,
    ReserveTooSmall,
    Stopped,
    handling_signals,
    supervise,
)
from mgpu.cluster.watchdog import Lost, hang_seconds
from mgpu.errors import InputError, MgpuError
from mgpu.files import cache_folder, filling, write_whole, writing
from mgpu.frontends.recipe.course import Course
from mgpu.plan.planner import Planner
from mgpu.plan.report import Report
from mgpu.run.folder import RunFolder
from mgpu.units import size
from mgpu.worker.job import Job

_MEMORY_RETRIES, _RESTARTS = 5, 20


def choose_transport(asked: str, gpus: bool, ranks: int) -> str:
    own = "nccl" if gpus else "mpi"
    if asked not in ("auto", own, "horovod"):
        raise InputError(
            f"--transport {asked} does not work on {'GPUs' if gpus else 'CPU ranks'}. Use {own}."
        )
    if asked == "horovod" and not find_spec("horovod"):
        raise InputError("Horovod is not installed. Build it with `mgpu doctor --install-horovod`.")
    if asked != "horovod" and gpus and ranks > 1 and not find_spec("nccl"):
        raise InputError(
            "NCCL's bindings are missing. Install them with `pip install '.[cuda]'` in mgpu's folder."
        )
    return own if asked == "auto" else asked


def _stop(number: int, _: object) -> None:
    raise Stopped(number, ".")


def run_folder(recipe: str, out: Path | None) -> RunFolder:
    return RunFolder(out or Path("runs", Path(recipe).stem))


@handling_signals(_stop)
def launch(options: Options, steps: int | None, out: Path | None, transport: str, dry_run: bool) -> None:
    run = run_folder(options.recipe, out)
    before = run.checkpoints.steps()[-1:]
    try:
        _launch(options, run, steps, transport, dry_run)
    except Stopped as stop:
        with handling_signals(lambda *_: None):  # Requeueing ends the job, with SIGTERM.
            if job := slurm.due_again(stop.number, advanced=run.checkpoints.steps()[-1:] > before):
                say(f"{stop} Requeueing job {job}.", "yellow")
                slurm.ask("scontrol", "requeue", job)
                sys.exit(stop.exit_status)
        raise


def _launch(options: Options, run: RunFolder, steps: int | None, transport: str, dry_run: bool) -> None:
    resolved, patience = options.resolve(run), hang_seconds()
    devices, hardware, words = options.devices()
    transport = choose_transport(transport, hardware.gpu is not None, len(devices))
    data = prepared(resolved.recipe, run.path)
    start = resume.start(run, resolved, data)
    planner = Planner(start.recipe, data, hardware)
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
        seen: set[str] = set()
        with run.recording(start.recipe, data, start.marker, lambda: bool(seen & {"step", "validation"})):
            end = _train(job, planner, report, run, options.min_devices, start.recipe.train.batch_size, seen)
    _say_finished(run, end["reason"], end["step"])


def _say_finished(run: RunFolder, reason: str, step: int) -> None:
    early = ": validation stopped improving" if reason == "no improvement" else ""
    say(f"Finished at step {step}{early}. Checkpoints are in {run.checkpoints.folder}.", "green")


def _say_all(warnings: list[str]) -> None:
    for warning in warnings:
        say(warning, "yellow")


def _without_the_lost(
    job: Job, planner: Planner, error: Lost, origin: str, least: int | None
) -> tuple[Job, Planner, Report] | None:
    """The job planned again, if some of its devices no longer answer."""
    kept, hardware, names = pool.survivors(job.devices, planner.hardware)
    if not names:
        return None
    news = f"{error}\nNo answer from {', '.join(names)}."
    if least is None or len(kept) < least:
        option = f" With --min-devices {len(kept)}, mgpu goes on by itself." * bool(kept)
        raise MgpuError(f"{news} Launch again, on any devices, to go on from {origin}.{option}")
    say(f"{news} Going on from {origin}, with {len(kept)} of {len(job.devices)} devices.", "yellow")
    planner = planner.moved(hardware)
    report = plan.make(planner)
    try:
        plan.require_fit(report)
    except InputError as refusal:
        raise MgpuError(str(refusal)) from None
    return job.model_copy(update={"devices": kept}), planner, report


def _train(
    job: Job,
    planner: Planner,
    report: Report,
    run: RunFolder,
    least: int | None,
    batch_size: int,
    seen: set[str],
) -> dict[str, Any]:
    """Adds the kind of each event to `seen`."""
    checkpoints = run.checkpoints
    retries = restarts = in_vain = 0
    while True:
        say(f"Plan: {plan.summary(report)}; up to {size(max(report.peak_bytes))} a device")
        if not retries and not restarts:
            plan.say_gain(report)
        job = job.with_memory(report.memory_limit)
        run.require_checkpoints()
        with writing(job.run):
            write_whole(job.run / "plan.json", report.model_dump_json(indent=1))
        saved = checkpoints.steps()
        try:
            with View(job.devices, seen) as view:
                return supervise(job, view.show)
        except OutOfMemory as error:
            parts = report.validation_parts
            if isinstance(error, OutOfMemoryInValidation) and parts < batch_size:
                say(f"{error} Going on with smaller batches for validation.", "yellow")
                report = report.model_copy(update={"validation_parts": 4 * parts})
                continue
            retries, tighter = retries + 1, planner.tighter(report)
            # A restart also undoes fragmentation, so the leanest plan goes on for as long as it gets further.
            if retries > _MEMORY_RETRIES or (tighter is None and checkpoints.steps() == saved):
                raise MgpuError(f"{error} Leaner plans do not help. Use more memory or devices.") from None
            say(
                f"{error} Going on with {'a leaner' if tighter else 'this'} plan and the same mathematics.",
                "yellow",
            )
            report = (tighter or report).model_copy(update={"validation_parts": parts})
        except ReserveTooSmall as error:
            retries += 1
            if retries > _MEMORY_RETRIES:
                raise MgpuError(f"{error} A larger reserve does not help. See {job.log(0).parent}.") from None
            planner, report = plan.with_larger_reserve(planner, error)
        except Lost as error:
            run.require_checkpoints()
            _say_all(checkpoints.set_aside_damaged())
            steps = checkpoints.steps()
            restarts, in_vain = restarts + 1, 1 if steps[-1:] > saved[-1:] else in_vain + 1
            origin = f"the checkpoint of step {steps[-1]}" if steps else "the start"
            if smaller := _without_the_lost(job, planner, error, origin, least):
                (job, planner, report), in_vain = smaller, 0
                continue
            if restarts > _RESTARTS or in_vain > error.tries:
                raise MgpuError(
                    f"{error}\nGiving up after {restarts} failures. Launch again to go on from {origin}."
                ) from None
            say(f"{error}\nRestarting from {origin}.", "yellow")
