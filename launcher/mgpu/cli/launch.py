"""`mgpu launch`: checks everything that can be checked, plans, and runs the ranks until they finish."""

import sys
from importlib.util import find_spec
from pathlib import Path

from mgpu.checkpoints import Checkpoints
from mgpu.cli import plan
from mgpu.cli.console import prepared, say, say_data
from mgpu.cli.options import Options
from mgpu.cli.view import View
from mgpu.cluster import pool, slurm
from mgpu.cluster.supervisor import OutOfMemory, Stopped, handling_signals, supervise
from mgpu.cluster.watchdog import Lost, hang_seconds
from mgpu.errors import InputError, MgpuError
from mgpu.files import write_whole
from mgpu.job import Job
from mgpu.plan.planner import Planner
from mgpu.plan.report import Report
from mgpu.runs import RunFolder
from mgpu.units import size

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
    recipe, patience = options.load(), hang_seconds()
    devices, hardware, words = options.devices()
    transport = choose_transport(transport, hardware.gpu is not None, len(devices))
    data = prepared(recipe)
    recipe, _ = run.resumed(recipe, data)
    planner = Planner(recipe, data, hardware)
    report = plan.make(planner)
    plan.require_fit(report)
    say_data(recipe, data)
    if dry_run:
        plan.show(report, words)
        return

    with run.claimed():
        _set_aside_damaged(run.checkpoints)
        _, progress = run.resumed(recipe, data)  # Another launch may have used the folder meanwhile.
        run.record(recipe, data)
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
        end = _train(job, planner, report, run.checkpoints, options.min_devices)
    early = ": validation stopped improving" if end["reason"] == "no improvement" else ""
    say(f"Finished at step {end['step']}{early}. Checkpoints are in {run.checkpoints.folder}.", "green")


def _set_aside_damaged(checkpoints: Checkpoints) -> None:
    for warning in checkpoints.set_aside_damaged():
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
    job: Job, planner: Planner, report: Report, checkpoints: Checkpoints, least: int | None
) -> dict[str, object]:
    retries = restarts = in_vain = 0
    while True:
        say(f"Plan: {plan.summary(report)}; up to {size(max(report.peak_bytes))} a device")
        write_whole(job.run / "plan.json", report.model_dump_json(indent=1))
        saved = checkpoints.steps()
        try:
            with View(job.devices) as view:
                return supervise(job, view.show)
        except OutOfMemory as error:
            retries, tighter = retries + 1, planner.tighter(report)
            # A restart also undoes fragmentation, so the leanest plan goes on for as long as it gets further.
            if retries > _MEMORY_RETRIES or (tighter is None and checkpoints.steps() == saved):
                raise MgpuError(f"{error} Leaner plans do not help. Use more memory or devices.") from None
            say(
                f"{error} Going on with {'a leaner' if tighter else 'this'} plan and the same mathematics.",
                "yellow",
            )
            report = tighter or report
        except Lost as error:
            _set_aside_damaged(checkpoints)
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
