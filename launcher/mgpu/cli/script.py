"""`mgpu launch` and `mgpu plan` for a script. One for Keras runs here, and one for Horovod on each rank."""

import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from mgpu.cli import plan
from mgpu.cli.console import say
from mgpu.cli.launch import choose_transport, requeue_if_due, run_folder
from mgpu.cli.options import Options, layout_overrides
from mgpu.cluster.restarts import Restarts
from mgpu.cluster.supervisor import Stopped, supervise
from mgpu.cluster.watchdog import hang_seconds
from mgpu.errors import InputError, MgpuError
from mgpu.files import cache_path
from mgpu.frontends.keras.originals import Originals
from mgpu.frontends.keras.process import ScriptProcess
from mgpu.frontends.keras.request import Halt, Request
from mgpu.frontends.python import Program, names_python
from mgpu.plan.copies import AnyPlan, Copies
from mgpu.recipe.load import explain, parse_yaml
from mgpu.recipe.settings import Parallel
from mgpu.run.fit_checkpoints import FitCheckpoints
from mgpu.units import size
from mgpu.worker.job import Device, Job


def program(first: str, words: tuple[str, ...]) -> Program | None:
    """None for a recipe. As after horovodrun, `python` may come first."""
    if words and names_python(first):
        found = Program.parse(words)
    elif first.endswith(".py"):
        found = Program(first, words, is_module=False, unbuffered=False)
    elif words:
        raise InputError(f"Only a .py script takes arguments, such as {words[0]}. For a recipe, use --set.")
    else:
        return None
    found.require_present()
    return found


def imports_horovod(script: Program) -> bool:
    """Whether its own file says so. Any other import is noticed as it happens."""
    source = b"" if script.is_module else Path(script.target).read_bytes()
    return re.search(rb"(?m)^(import|from)\s+horovod\b", source) is not None


def _pins(options: Options) -> Parallel:
    pins = {}
    for override in [*options.overrides, *layout_overrides(options.layout or "")]:
        key, _, text = override.partition("=")
        if not key.startswith("parallel."):
            raise InputError(f"A script sets {key} itself. With a script, --set takes only parallel.* keys.")
        pins[key.removeprefix("parallel.")] = parse_yaml(text, f"--set {key}")
    try:
        return Parallel.model_validate(pins)
    except ValidationError as error:
        raise InputError("\n".join(explain(error, "parallel"))) from None


def _job(script: Program, run: Path, devices: list[Device], transport: str, profile: bool = False) -> Job:
    (run / "logs").mkdir(exist_ok=True)
    return Job(
        run=run,
        data=run,
        devices=devices,
        transport=transport,
        steps=None,
        profile=profile,
        hang_seconds=hang_seconds(),
        script={"words": script.words, "folder": os.getcwd(), "horovod": False},
    )


def launch(
    options: Options, script: Program, steps: int | None, out: Path | None, transport: str, dry_run: bool
) -> None:
    if steps:
        raise InputError("--steps does not apply to a script. Leave it out.")
    pins, (devices, hardware, where) = _pins(options), options.devices()
    transport = choose_transport(transport, hardware.gpu is not None, len(devices))
    run = run_folder(script, out)
    if run.checkpoints.steps():
        raise InputError(f"{run.path} holds a recipe's run. Choose another --out.")
    with run.claimed():
        job = _job(script, run.path, devices, transport, options.profile)
        checkpoints = FitCheckpoints(run.path)
        say(f"Devices: {where}")
        if imports_horovod(script):
            return _run_horovod(job, options, dry_run)
        if options.resume and not checkpoints.files():
            _note(f"{run.path} has no checkpoint, so the script starts afresh.")
        if not (options.resume or dry_run) and (aside := checkpoints.start_afresh()):
            _note(
                f"The script starts afresh. The checkpoints of its unfinished launch are now in {aside}. "
                f"To go on from those, rename that folder to {checkpoints.folder.name} and add --resume."
            )
        restarts = Restarts(job, hardware.with_fixed_limit(), options.min_devices, _note)
        show = (lambda found: plan.present(found, where, as_json=False)) if dry_run else None
        _run_keras(restarts, script, options, pins, checkpoints, show)


def show_plan(options: Options, script: Program, instance: str | None, as_json: bool) -> None:
    """A dry run that has no run folder, and whose devices need not exist."""
    if imports_horovod(script):
        raise InputError("A Horovod script is not planned.")
    pins, (hardware, where) = _pins(options), plan.hardware_for(options, instance)
    if hardware.gpu:
        devices = [Device(memory=hardware.memory, cores=[])] * hardware.count
    else:  # Ranks start only to time the processor, which those on this host can do.
        devices = options.devices()[0]
        devices = [device for device in devices if not device.route] or devices
    folder = Path(tempfile.mkdtemp(dir=cache_path("scripts").parent))
    results = os.dup(1)
    os.dup2(2, 1)  # What the script prints is no part of the plan.

    def show(found: AnyPlan) -> None:
        sys.stdout.flush()
        os.dup2(results, 1)
        plan.present(found, where, as_json)

    restarts = Restarts(_job(script, folder, devices, "mpi"), hardware.with_fixed_limit(), None, _note)
    _run_keras(restarts, script, options, pins, FitCheckpoints(folder), show, lambda: shutil.rmtree(folder))


def _note(text: str) -> None:
    say(f"mgpu: {text}", "yellow")


def _announce(name: str, report: AnyPlan) -> None:
    if isinstance(report, Copies):
        return _note(f"{name} trains {report.description}.")
    _note(f"{name} trains with {plan.summary(report)}; up to {size(max(report.peak_bytes))} a device")
    plan.say_gain(report)


def _show(event: dict[str, Any]) -> None:
    if event["kind"] == "note":
        _note(event["text"])


class _RankOutput:
    """Prints what the ranks of a Horovod script write. A long write arrives in pieces, and is joined."""

    def __init__(self) -> None:
        self._pieces: dict[tuple[int, int], list[str]] = {}

    def __call__(self, event: dict[str, Any]) -> None:
        if event["kind"] != "output":
            return _show(event)
        source = event["rank"], event["stream"]
        self._pieces.setdefault(source, []).append(event["text"])
        if not event["more"]:
            stream = (sys.stdout if event["stream"] == 1 else sys.stderr).buffer
            stream.write("".join(self._pieces.pop(source)).encode("latin-1"))
            stream.flush()


def _run_horovod(job: Job, options: Options, dry_run: bool) -> None:
    if not find_spec("horovod"):
        raise InputError("This script needs Horovod. Build it with `mgpu doctor --install-horovod`.")
    if dry_run or options.layout or options.overrides or options.profile or options.resume:
        raise InputError(
            "A Horovod script is not planned, and saves for itself. "
            "Leave out --dry-run, --layout, --set, --profile and --resume."
        )
    supervise(job.model_copy(update={"script": (job.script or {}) | {"horovod": True}}), _RankOutput())


def _run_keras(
    restarts: Restarts,
    script: Program,
    options: Options,
    pins: Parallel,
    checkpoints: FitCheckpoints,
    show: Callable[[AnyPlan], None] | None,
    clean_up: Callable[[], None] = lambda: None,
) -> None:
    """With `show`, it is a dry run. `clean_up` is called once the script's files are back."""
    job, meta_path, environment = restarts.job, list(sys.meta_path), dict(os.environ)
    process = ScriptProcess(restarts, Originals(job.run / f"originals-{uuid.uuid4().hex[:8]}"), _show)
    dry_run = show is not None

    def stopped() -> Stopped | None:
        if not process.signals.first:
            return None
        saved = checkpoints.latest_step
        detail = f", with a checkpoint of step {saved}. To go on from it, add --resume." if saved else "."
        requeue_if_due(stop := Stopped(process.signals.first, detail), advanced=bool(saved))
        return stop

    def leave(halt: Halt) -> NoReturn:
        """Runs no more of the script, not even its `finally`."""
        process.end(orderly=False)
        status = 0
        try:
            clean_up()
            if error := stopped() or halt.error:
                raise error
            if show and halt.plan:
                show(halt.plan)
        except MgpuError as error:
            say(f"mgpu: {error}")
            status = error.exit_status
        except SystemExit as requeued:
            status = int(requeued.code or 0)
        sys.stdout.flush()
        os._exit(status)

    def start_again_with_horovod() -> NoReturn:
        process.end(orderly=False)
        _note("The script imports Horovod, so it starts again on every rank.")
        sys.meta_path[:] = meta_path
        os.environ.update(environment)
        try:
            _run_horovod(job, options, dry_run)
        except MgpuError as error:
            leave(Halt(error))
        leave(Halt())

    request = Request(script, pins, dry_run, checkpoints, _note, _announce, leave, start_again_with_horovod)
    try:
        status = process.run(request)
    except Halt as halt:
        leave(halt)
    finally:
        process.end(orderly=True)
        clean_up()
    if stop := stopped():
        raise stop
    if not (status or process.distributed) and (len(job.devices) > 1 or dry_run):
        raise InputError(
            f"{script.target} has run once, without the devices, because it never called keras.Model.fit. "
            "To use them, call that, or put its training step under @tf.function."
        )
    if not status:
        checkpoints.note_finished()
    sys.exit(status)
