"""`mgpu evaluate`, `generate` and `export`. The words after RUN are parsed by the model's own options."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from pydantic import ValidationError

from mgpu.claim import claim, reserve
from mgpu.cli.console import messages, say
from mgpu.cluster import devices
from mgpu.data.prepared import copy_learnt, splits
from mgpu.errors import InputError, MgpuError
from mgpu.recipe.load import explain
from mgpu.recipe.settings import Settings
from mgpu.runs import Saved

if TYPE_CHECKING:
    from mgpu.inference.session import Session


def _checked(kind: type[Settings], values: dict[str, Any], *section: str) -> Any:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(explain(error, *section))) from None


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
    return _checked(kind, values), given


@contextlib.contextmanager
def _session(saved: Saved) -> Iterator["Session"]:
    """On the GPU with the most free memory, else on the CPU."""
    gpus = sorted(devices.visible_gpus(), key=lambda gpu: -gpu.free)[:1]
    device = (devices.gpu_devices(gpus, None) if gpus else devices.cpu_devices(1, None))[0]
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    terminal = os.dup(2)
    with open(os.devnull, "w") as nothing:  # As it loads, TensorFlow prints whatever its log level.
        os.dup2(nothing.fileno(), 2)
        try:
            claim(device)
            reserve(device)
            import tensorflow as tf

            from mgpu.inference.session import Session
        finally:
            os.dup2(terminal, 2)
    say(f"Model: {saved.checkpoint}")
    try:
        yield Session(saved)
    except tf.errors.ResourceExhaustedError:
        hint = "Use the host's memory with CUDA_VISIBLE_DEVICES set to nothing" if gpus else "Ask for less"
        raise MgpuError(f"The device ran out of memory. {hint}.") from None


def evaluate(saved: Saved, words: Sequence[str]) -> None:
    task, data = saved.recipe.task(), saved.recipe.data
    flag = click.Option(["--json", "as_json"], is_flag=True, help="Print the scores as JSON.")
    options, given = _parse("evaluate", task.decoding, words, flag)
    files = given["files"][0] if len(given["files"]) == 1 else given["files"] or data.valid
    if data.train and not files:
        raise InputError("This run has no data.valid. Name the files to evaluate on, after the run.")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if files:
            files = _checked(type(data), {"valid": files}, "data").valid
        else:
            files = stack.enter_context(splits(task))["valid"]
        copy_learnt(saved.learnt, folder := Path(scratch))
        with messages.status("Reading the data"):
            note = task.store(folder, "valid", files)
        say(f"Data: {note}")
        examples = task.examples(folder, "valid")
        assert examples is not None
        session = stack.enter_context(_session(saved))
        scores = session.measure(examples) | session.generator.score(files, examples, options).scores
    click.echo(
        json.dumps(scores) if given["as_json"] else "\n".join(f"{k} {x:.4f}" for k, x in scores.items())
    )


def generate(saved: Saved, words: Sequence[str]) -> None:
    options, given = _parse("generate", saved.recipe.task().generation, words)
    with _session(saved) as session:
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
    with _session(saved) as session:
        session.export(folder)
        say(f"Exported the signatures {', '.join(session.generator.functions)}.", "green")
    click.echo(folder)
