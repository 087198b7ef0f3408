"""Prepares a task's data once, into a cache keyed by the contents of its files."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mgpu.files import cache_path, digest
from mgpu.model import Task

_SUMMARY = "prepared.txt"
_FORMAT = 1


@dataclass(frozen=True)
class Prepared:
    folder: Path
    digest: str
    """Of the prepared files, so it survives moving the originals or saving them another way."""
    notes: list[str]


def prepare(task: Task) -> Prepared:
    key = [digest(item) if isinstance(item, Path) else item for item in task.preparation()]
    folder = cache_path("data", _FORMAT, type(task).__module__, type(task).__qualname__, key)
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            work = Path(scratch, "work")
            work.mkdir()
            notes = task.prepare(work)
            summary = {"digest": digest(*sorted(work.iterdir())), "notes": notes}
            (work / _SUMMARY).write_text(json.dumps(summary))
            try:
                work.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another launch prepared the same data first.
                    raise
    return Prepared(folder, **json.loads((folder / _SUMMARY).read_text()))
