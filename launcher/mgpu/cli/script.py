"""`mgpu launch SCRIPT.py`: starts the ranks for a user's script, and passes on what it prints."""

import re
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mgpu.cli import plan
from mgpu.cli.console import say
from mgpu.cli.launch import choose_transport, run_folder
from mgpu.cli.options import Options, layout_overrides
from mgpu.cluster.supervisor import OutOfMemory, supervise
from mgpu.cluster.watchdog import Lost
from mgpu.errors import InputError, MgpuError
from mgpu.plan.report import Report
from mgpu.recipe.load import explain, parse_yaml
from mgpu.recipe.settings import Parallel
from mgpu.script import signals
from mgpu.script.originals import Originals
from mgpu.script.request import Request
from mgpu.units import size
from mgpu.worker.job import Job

_MEMORY_RETRIES = 2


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
    devices, hardware, where = options.devices()
    run = run_folder(words[0], out)
    request = Request(
        words=words,
        folder=Path.cwd(),
        stdin=Path("/proc/self").resolve() / "fd/0",
        horovod=bool(re.search(rb"(?m)^(import|from)\s+horovod\b", Path(words[0]).read_bytes())),
        pins=_pins(options),
        hardware=hardware,
        dry_run=dry_run,
        originals=run.path / f"originals-{uuid.uuid4().hex[:8]}",
    )
    if run.checkpoints.steps():
        raise InputError(f"{run.path} holds a recipe's run. Choose another --out.")

    chosen = choose_transport(transport, hardware.gpu is not None, len(devices))
    job = Job(run=run.path, data=run.path, devices=devices, transport=chosen, steps=None)
    with run.claimed():
        (run.path / "logs").mkdir(exist_ok=True)
        say(f"Devices: {where}")
        try:
            with signals.recorded(run.path):
                end = _run(job, request)
        finally:
            Originals(request.originals).restore()  # They are gone by now if the script has trained.
        if end["reason"] == "plan":
            plan.require_fit(report := _report(job))
            plan.show(report, where)
    if end["reason"] == "unused" and (len(devices) > 1 or dry_run):
        raise InputError(
            f"{words[0]} has run once, on one device, because it never called keras.Model.fit. "
            "To use all devices, move its training loop into a model's train_step."
        )
    sys.exit(end["status"])


def _report(job: Job) -> Report:
    return Report.model_validate_json((job.run / "plan.json").read_bytes())


def _run(job: Job, request: Request) -> dict[str, Any]:
    """The script starts again only while it has trained nothing."""
    kinds = set()

    def show(event: dict[str, Any]) -> None:
        kinds.add(event["kind"])
        match event["kind"]:
            case "output":
                stream = (sys.stdout if event["stream"] == 1 else sys.stderr).buffer
                stream.write(event["text"].encode("latin-1"))
                stream.flush()
            case "stepped":
                kinds.discard("doubtful")
            case "note":
                say(f"mgpu: {event['text']}", "yellow")
            case "plan":
                report = _report(job)
                peak = size(max(report.peak_bytes))
                say(
                    f"mgpu: {event['model']} trains with {plan.summary(report)}; up to {peak} a device",
                    "yellow",
                )
                plan.say_gain(report)

    while True:
        if request.horovod and not find_spec("horovod"):
            raise InputError("This script needs Horovod. Build it with `mgpu doctor --install-horovod`.")
        if request.horovod and (request.dry_run or request.pins != Parallel()):
            raise InputError("A Horovod script is not planned. Leave out --dry-run, --layout and --set.")
        kinds.clear()
        try:
            end = supervise(job.model_copy(update={"script": request.model_dump(mode="json")}), show)
        except OutOfMemory as error:
            if "stepped" in kinds or "fit" not in kinds or request.failures == _MEMORY_RETRIES:
                advice = "Use more memory or devices" + ", or more --layout microbatches=" * ("plan" in kinds)
                raise MgpuError(f"{error} {advice}. The logs are in {job.log(0).parent}.") from None
            say(f"mgpu: {error} The script starts again, with a leaner plan.", "yellow")
            request.failures += 1
            continue
        except Lost as error:
            if "doubtful" not in kinds:
                raise
            say(f"mgpu: {error}", "yellow")  # Some of TensorFlow's kernels crash when memory runs out.
            return {"reason": "plan"}
        if end["reason"] != "horovod":
            return end
        say("mgpu: The script imports Horovod, so it starts again on every rank.", "yellow")
        request.horovod = True
