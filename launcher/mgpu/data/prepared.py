"""Prepares a task's data once, into a cache keyed by the contents of its files."""

import inspect
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mgpu.files import cache_path, digest
from mgpu.model import Split, Task

_SUMMARY = "prepared.txt"
_FORMAT = 2


@dataclass(frozen=True)
class Prepared:
    folder: Path
    digest: str
    """Of the prepared files, so it survives moving the originals or saving them another way."""
    notes: list[str]


@contextmanager
def splits(task: Task) -> Iterator[dict[Split, Any]]:
    """The files of each split: the user's, or the built-in sample's."""
    with tempfile.TemporaryDirectory() as scratch:
        found: dict[Split, Any] = (
            {"train": task.data.train} if task.data.train else task.sample(Path(scratch))
        )
        yield {**found, "valid": task.data.valid} if task.data.valid else found


def copy_learnt(source: Path, target: Path) -> None:
    """Copies what `Task.learn` wrote."""
    target.mkdir(exist_ok=True)
    for path in [*source.glob("*.json"), *source.glob("*.model")]:
        shutil.copyfile(path, target / path.name)


def prepare(task: Task) -> Prepared:
    key = [digest(item) if isinstance(item, Path) else item for item in task.preparation()]
    code = digest(
        Path(inspect.getfile(type(task)))
    )  # A user's module changes, and shares its name with others.
    folder = cache_path("data", _FORMAT, code, type(task).__qualname__, key)
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, splits(task) as files:
            work = Path(scratch, "work")
            work.mkdir()
            task.learn(work, files["train"])
            notes = [f"{split}: {task.store(work, split, files[split])}" for split in sorted(files)]
            exact = sorted(path for path in work.iterdir() if path.suffix not in task.inexact)
            summary = {"digest": digest(*exact), "notes": notes}
            (work / _SUMMARY).write_text(json.dumps(summary))
            try:
                work.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another launch prepared the same data first.
                    raise
    return Prepared(folder, **json.loads((folder / _SUMMARY).read_text()))
