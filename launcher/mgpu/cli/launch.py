"""`mgpu launch`: checks everything that can be checked, plans, and runs the ranks until they finish."""

from importlib.util import find_spec
from pathlib import Path

from mgpu.checkpoints import Checkpoints
from mgpu.cli import plan
from mgpu.cli.console import prepared, say, say_data
from mgpu.cli.options import Options
from mgpu.cli.view import View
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


@handling_signals(_stop)
def launch(options: Options, steps: int | None, out: Path | None, transport: str, dry_run: bool) -> None:
    recipe, patience = options.load(), hang_seconds()
    devices, hardware, words = options.devices()
    transport = choose_transport(transport, hardware.gpu is not None, len(devices))
    run = RunFolder(out or Path("runs", Path(options.recipe).stem))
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
            hang_seconds=patience,
        )
        end = _train(job, planner, report, run.checkpoints)
    early = ": validation stopped improving" if end["reason"] == "no improvement" else ""
    say(f"Finished at step {end['step']}{early}. Checkpoints are in {run.checkpoints.folder}.", "green")


def _set_aside_damaged(checkpoints: Checkpoints) -> None:
    for warning in checkpoints.set_aside_damaged():
        say(warning, "yellow")


def _train(job: Job, planner: Planner, report: Report, checkpoints: Checkpoints) -> dict[str, object]:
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
            if restarts > _RESTARTS or in_vain > error.tries:
                raise MgpuError(
                    f"{error}\nGiving up after {restarts} failures. Launch again to go on from {origin}."
                ) from None
            say(f"{error}\nRestarting from {origin}.", "yellow")
