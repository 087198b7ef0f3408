"""`mgpu launch SCRIPT.py`: runs a Keras script in this process, or a Horovod script on every rank."""

import os
import re
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from mgpu.cli import plan
from mgpu.cli.console import say
from mgpu.cli.launch import choose_transport, run_folder
from mgpu.cli.options import Options, layout_overrides
from mgpu.cluster.restarts import Restarts
from mgpu.cluster.supervisor import Stopped, supervise
from mgpu.cluster.watchdog import hang_seconds
from mgpu.errors import InputError, MgpuError
from mgpu.frontends.keras.originals import Originals
from mgpu.frontends.keras.process import ScriptProcess
from mgpu.frontends.keras.request import Halt, Request
from mgpu.plan.report import Report
from mgpu.recipe.load import explain, parse_yaml
from mgpu.recipe.settings import Parallel
from mgpu.units import size
from mgpu.worker.job import Job


def program(first: str, words: tuple[str, ...]) -> list[str] | None:
    """The script and its arguments, or None for a recipe. As after horovodrun, `python` may come first."""
    given = list(words) if words and re.fullmatch(r"python[\d.]*", Path(first).name) else [first, *words]
    if given[0].endswith(".py"):
        if not Path(given[0]).is_file():
            raise InputError(f"There is no script {given[0]}.")
        return given
    if words:
        raise InputError(f"Only a .py script takes arguments, such as {words[0]}. For a recipe, use --set.")
    return None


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


def launch(
    options: Options, words: list[str], steps: int | None, out: Path | None, transport: str, dry_run: bool
) -> None:
    if steps or options.profile:
        raise InputError(f"{'--steps' if steps else '--profile'} does not apply to a script. Leave it out.")
    pins, (devices, hardware, where) = _pins(options), options.devices()
    run = run_folder(words[0], out)
    if run.checkpoints.steps():
        raise InputError(f"{run.path} holds a recipe's run. Choose another --out.")
    job = Job(
        run=run.path,
        data=run.path,
        devices=devices,
        transport=choose_transport(transport, hardware.gpu is not None, len(devices)),
        steps=None,
        hang_seconds=hang_seconds(),
        script={"words": words, "folder": os.getcwd(), "horovod": False},
    )
    with run.claimed():
        (run.path / "logs").mkdir(exist_ok=True)
        say(f"Devices: {where}")
        if re.search(rb"(?m)^(import|from)\s+horovod\b", Path(words[0]).read_bytes()):
            return _run_horovod(job, pins, dry_run)
        restarts = Restarts(job, hardware.with_fixed_limit(), options.min_devices, _note)
        _run_keras(restarts, words, pins, dry_run, where)


def _note(text: str) -> None:
    say(f"mgpu: {text}", "yellow")


def _announce(name: str, report: Report) -> None:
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


def _run_horovod(job: Job, pins: Parallel, dry_run: bool) -> None:
    if not find_spec("horovod"):
        raise InputError("This script needs Horovod. Build it with `mgpu doctor --install-horovod`.")
    if dry_run or pins != Parallel():
        raise InputError("A Horovod script is not planned. Leave out --dry-run, --layout and --set.")
    supervise(job.model_copy(update={"script": (job.script or {}) | {"horovod": True}}), _RankOutput())


def _run_keras(restarts: Restarts, words: list[str], pins: Parallel, dry_run: bool, where: str) -> None:
    job, meta_path, environment = restarts.job, list(sys.meta_path), dict(os.environ)
    process = ScriptProcess(restarts, Originals(job.run / f"originals-{uuid.uuid4().hex[:8]}"), _show)

    def leave(halt: Halt) -> NoReturn:
        """Runs no more of the script, not even its `finally`."""
        process.end(orderly=False)
        error = Stopped(process.signals.first, ".") if process.signals.first else halt.error
        if halt.report:
            plan.show(halt.report, where)
        if error:
            say(f"mgpu: {error}")
        sys.stdout.flush()
        os._exit(error.exit_status if error else 0)

    def start_again_with_horovod() -> NoReturn:
        process.end(orderly=False)
        _note("The script imports Horovod, so it starts again on every rank.")
        sys.meta_path[:] = meta_path
        os.environ.update(environment)
        try:
            _run_horovod(job, pins, dry_run)
        except MgpuError as error:
            leave(Halt(error))
        leave(Halt())

    try:
        status = process.run(Request(words, pins, dry_run, _note, _announce, leave, start_again_with_horovod))
    except Halt as halt:
        leave(halt)
    finally:
        process.end(orderly=True)
    if process.signals.first:
        raise Stopped(process.signals.first, ".")
    if not (status or process.distributed) and (len(job.devices) > 1 or dry_run):
        raise InputError(
            f"{words[0]} has run once, without the devices, because it never called keras.Model.fit. "
            "To use them, call that, or put its training step under @tf.function."
        )
    sys.exit(status)
