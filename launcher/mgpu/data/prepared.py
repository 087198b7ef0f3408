"""Prepares a task's data once, into a cache keyed by the contents of its files, and checks it at each use."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mgpu.data import learnt
from mgpu.data.cache_key import fingerprint, preparing_code
from mgpu.data.sources import identity
from mgpu.errors import InputError, MgpuError
from mgpu.files import cache_path, digest, filling, sha256
from mgpu.model import Split, Task

_SUMMARY = "prepared.txt"


@dataclass(frozen=True)
class Prepared:
    """A task's data as it lies in the cache, with the hashes that identify it."""

    folder: Path
    digest: str
    """It covers the prepared files, so it survives moving the originals or saving them another way."""
    notes: list[str]
    training: str
    """The digest of what was learnt and of the training split, without the validation data."""


class _File(BaseModel):
    identity: str
    sha256: str


class _Summary(BaseModel):
    digest: str
    training: str
    notes: list[str]
    files: dict[str, _File]


@contextmanager
def splits(task: Task) -> Iterator[dict[Split, Any]]:
    """The files of each split: the user's, or the built-in sample's."""
    found: dict[Split, Any]
    with tempfile.TemporaryDirectory() as scratch:
        with filling(Path(scratch).parent):
            found = {"train": task.data.train} if task.data.train else task.sample(Path(scratch))
        yield {**found, "valid": task.data.valid} if task.data.valid else found


def prepare(task: Task, base: Path | None = None) -> Prepared:
    """`base` is a folder with another run's learnt files, which the task then inherits."""
    code = digest(*preparing_code(task))

    def place() -> Path:
        inherited = learnt.inheritable(base) if base else None
        return cache_path("data", code, type(task).__qualname__, fingerprint(task.preparation()), inherited)

    folder = place()
    if not (summary := _whole(folder)):
        with filling(folder.parent), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (work := Path(scratch, "work")).mkdir()
            summary = _fill(work, task, base)
            if place() != folder:  # A file changed while it was read, so neither key describes the result.
                folder = cache_path("data", scratch, summary.digest)
            summary = _publish(work, folder) or summary
    return Prepared(folder, summary.digest, summary.notes, summary.training)


def require_whole(folder: Path) -> None:
    """Checks the data again, for a rank that may start days after the launcher did so."""
    if not _whole(folder):
        raise MgpuError(f"Files in {folder} were removed or changed. Launch again to prepare the data anew.")


def _fill(work: Path, task: Task, base: Path | None) -> _Summary:
    with splits(task) as files, _explaining_a_missing_file(work, base):
        notes = []
        if base:
            learnt.copy_inheritable(base, work / learnt.INHERITED)
            learnt.copy_learnt(work / learnt.INHERITED, work)
            notes.append(task.inherit(work, files["train"]))
        else:
            task.learn(work, files["train"])
        decided = {path: digest(path) for path in work.iterdir() if path.is_file()}
        notes.append(f"train: {task.store(work, 'train', files['train'])}")
        without_validation = set(work.rglob("*"))
        if "valid" in files:
            notes.append(f"valid: {task.store(work, 'valid', files['valid'])}")
    if base:
        _require_unchanged(decided)
    own = [path for path in sorted(work.rglob("*")) if path.parent != work / learnt.INHERITED]
    exact = [path for path in own if path.is_file() and path.suffix not in task.inexact]
    learnt.write_list(work, decided)
    sealed = {path: _seal(path) for path in work.rglob("*") if path.is_file()}

    def combined(paths: list[Path]) -> str:
        """What `digest` gives, without reading the files again."""
        return hashlib.sha256(b"".join(bytes.fromhex(sealed[path].sha256) for path in paths)).hexdigest()

    summary = _Summary(
        digest=combined(exact),
        training=combined([path for path in exact if path in without_validation]),
        notes=[note for note in notes if note],
        files={str(path.relative_to(work)): file for path, file in sealed.items()},
    )
    (work / _SUMMARY).write_text(summary.model_dump_json(), encoding="utf-8")
    return summary


def _require_unchanged(inherited: dict[Path, str]) -> None:
    """A dictionary that `store` makes anew would give the base's rows to other tokens."""
    for path, before in inherited.items():
        if "train" not in path.name and "valid" not in path.name and digest(path) != before:
            raise InputError(
                f"train.init_from: this model's `store` replaces {path.name}, which the base's weights may "
                "depend on. Write that file in `learn`, or name it after its split."
            )


def _seal(path: Path) -> _File:
    """Puts the file on the disk first: after a power cut it could have its size and times, but hold zeros."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return _File(identity=identity(path), sha256=sha256(path).hex())


def _whole(folder: Path) -> _Summary | None:
    """The summary, if every file is as it was written. Only files that were touched since are read."""
    try:
        summary = _Summary.model_validate_json((folder / _SUMMARY).read_bytes())
        for name, file in summary.files.items():
            if identity(folder / name) != file.identity and sha256(folder / name).hex() != file.sha256:
                return None
    except (OSError, ValueError):
        return None
    return summary


def _publish(work: Path, folder: Path) -> _Summary | None:
    """Moves `work` into the cache, unless another launch was first. Then it returns that one's summary."""
    if earlier := _whole(folder):
        return earlier
    try:
        with suppress(FileNotFoundError):
            folder.rename(work.with_name("damaged"))
        work.rename(folder)
    except OSError:
        if not (earlier := _whole(folder)):
            raise
    return earlier


@contextmanager
def _explaining_a_missing_file(work: Path, base: Path | None) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if not (base and error.filename and Path(error.filename).is_relative_to(work)):
            raise
        raise InputError(
            f"train.init_from: {base} lacks {Path(error.filename).name}, which this model learns from its "
            "data. Name a run of the same model, or copy the file that its weights were trained with there."
        ) from None
