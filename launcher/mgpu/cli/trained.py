"""`mgpu evaluate`, `generate` and `export`. The words after RUN are parsed by the model's own options."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from pydantic import ValidationError

from mgpu.cli.console import messages, say
from mgpu.cluster import devices
from mgpu.data.learnt import copy_learnt
from mgpu.data.prepared import splits
from mgpu.errors import InputError, MgpuError
from mgpu.files import filling
from mgpu.recipe.load import explain
from mgpu.recipe.settings import DataSettings, Settings
from mgpu.run.checkpoints import WEIGHTS, tensor_path
from mgpu.run.folder import Saved
from mgpu.units import size
from mgpu.worker.device_setup import reserve, set_up_device
from mgpu.worker.job import Device

if TYPE_CHECKING:
    from mgpu.inference.session import InferenceSession


def _parse(
    name: str, kind: type[Settings], words: Sequence[str], *own: click.Option
) -> tuple[Any, dict[str, Any]]:
    """The model's options, and the rest: `files` and the command's `own`. Either - or _ joins words."""
    options = [
        click.Option(
            [f"--{key.replace('_', '-')}"],
            type=str,
            metavar="VALUE",
            help=f"{field.description} [default: {field.default}]",
        )
        for key, field in kind.model_fields.items()
    ]
    files = click.Argument(["files"], nargs=-1, type=click.Path(exists=True, path_type=Path))
    command = click.Command(name, params=[files, *options, *own], help=kind.__doc__)
    given = command.make_context(
        f"mgpu {name} RUN", list(words), token_normalize_func=lambda word: word.replace("_", "-")
    ).params
    values = {key: value for key in kind.model_fields if (value := given.pop(key)) is not None}
    try:
        return kind.model_validate(values), given
    except ValidationError as error:
        raise InputError("\n".join(explain(error))) from None


def _roomiest_gpu(saved: Saved) -> Device | None:
    """The GPU with the most free memory, unless that is too little, as it is while all of them train."""
    gpus = sorted(devices.visible_gpus(), key=lambda gpu: -gpu.free)
    if not gpus:
        return None
    with contextlib.suppress(InputError):
        (device,) = devices.gpu_devices(gpus[:1], None)
        if device.memory >= 2 * tensor_path(saved.checkpoint, WEIGHTS).stat().st_size:
            return device
    say(f"No GPU has more than {size(gpus[0].free)} free, so the model runs on the CPU.", "yellow")
    return None


def _set_up(gpu: Device | None) -> Device:
    """Sets up that GPU if TensorFlow can use it, else the CPU."""
    if gpu:
        with contextlib.suppress(InputError):
            set_up_device(gpu)
            return gpu
    (cpu,) = devices.cpu_devices(1, None)
    set_up_device(cpu)
    reserve(cpu)
    return cpu


@contextlib.contextmanager
def _session(saved: Saved, gpu: Device | None) -> Iterator["InferenceSession"]:
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    terminal = os.dup(2)
    with open(os.devnull, "w") as nothing:  # As it loads, TensorFlow prints whatever its log level.
        os.dup2(nothing.fileno(), 2)
        try:
            device = _set_up(gpu)
            import tensorflow as tf

            from mgpu.inference.session import InferenceSession
        finally:
            os.dup2(terminal, 2)
    if device.gpu:
        # These graphs are not compiled. Unless Grappler simplifies their loops, each turn's condition goes
        # to the GPU and back.
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    elif gpu:
        say("TensorFlow cannot use the GPU, so the model runs on the CPU. `mgpu doctor` says why.", "yellow")
    say(f"Model: {saved.checkpoint}" + (f", on GPU {device.gpu}" if device.gpu else ""))
    try:
        yield InferenceSession(saved)
    except tf.errors.ResourceExhaustedError:
        on_host = "Use the host's memory with CUDA_VISIBLE_DEVICES set to nothing"
        advice = on_host if device.gpu else "Ask for less"
        raise MgpuError(f"The device ran out of memory. {advice}.") from None


def _as_valid(data: DataSettings, files: Any) -> Any:
    """`files`, checked as a value of `data.valid`. The run's other files need not exist any more."""
    changed = data.model_copy()
    try:
        data.__pydantic_validator__.validate_assignment(changed, "valid", files)
    except ValidationError as error:
        raise InputError("\n".join(explain(error, "data"))) from None
    return changed.valid


def _with_data_keys(saved: Saved, options: Settings) -> Saved:
    """An option that is named like a key of the data section takes that key's place."""
    data = saved.recipe.data
    keys = {key: value for key, value in options if key in type(data).model_fields and value is not None}
    return replace(saved, recipe=replace(saved.recipe, data=data.model_copy(update=keys)))


def evaluate(saved: Saved, words: Sequence[str]) -> None:
    flag = click.Option(["--json", "as_json"], is_flag=True, help="Print the scores as JSON.")
    options, given = _parse("evaluate", saved.recipe.task().decoding, words, flag)
    saved = _with_data_keys(saved, options)
    task, data = saved.recipe.task(), saved.recipe.data
    files = given["files"][0] if len(given["files"]) == 1 else given["files"] or data.valid
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        files = _as_valid(data, files) if files else stack.enter_context(splits(task)).get("valid")
        if not files:
            raise InputError("This run has no data.valid. Name the files to evaluate on, after the run.")
        with messages.status("Reading the data"), filling(folder := Path(scratch)):
            copy_learnt(saved.learnt, folder)
            note = task.store(folder, "valid", files)
        say(f"Data: {note}")
        examples = task.examples(folder, "valid")
        assert examples is not None
        signatures = {f"{name}_signature": text for name, text in task.signatures(files, options).items()}
        for name, text in signatures.items():
            say(f"{name} {text}")
        session = stack.enter_context(_session(saved, _roomiest_gpu(saved)))
        scores = session.evaluate(files, examples, options)
    if given["as_json"]:
        click.echo(json.dumps(scores | signatures))
    else:
        click.echo("\n".join(f"{name} {score:.4f}" for name, score in scores.items()))


def generate(saved: Saved, words: Sequence[str]) -> None:
    options, given = _parse("generate", saved.recipe.task().generation, words)
    with _session(saved, _roomiest_gpu(saved)) as session:
        for text in session.generator.generate(given["files"], options):
            sys.stdout.write(text)
            sys.stdout.flush()


def export(saved: Saved, out: Path | None) -> None:
    folder = out or saved.run / "export" / saved.checkpoint.name
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} already exists. Delete it, or choose another --out.")
    for path in (saved.learnt, *saved.learnt.glob("*")):
        if path.is_symlink():
            raise InputError(
                f"{path} is a link, and the export would hold what it points at. Copy that there."
            )
    with _session(saved, gpu=None) as session:
        session.export(folder)
        say(f"Exported the signatures {', '.join(session.generator.functions)}.", "green")
    click.echo(folder)
