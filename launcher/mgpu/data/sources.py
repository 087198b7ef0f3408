"""Finding and opening a corpus's files, and accounting for those that cannot be used."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from mgpu.errors import InputError
from mgpu.files import sha256

STDIN = Path("/dev/stdin")
_PACKERS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_NAMED = 5
_AHEAD = 64

Item = TypeVar("Item")
Result = TypeVar("Result")


class Skipped:
    """Counts what was left out, by reason, and keeps the first few names."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._names: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, name: str | Path) -> None:
        self._counts[reason] += 1
        if self._counts[reason] <= _NAMED:
            self._names[reason].append(str(name))

    def __str__(self) -> str:
        """A remark to append to a sentence. Empty if nothing was skipped."""
        reasons = [
            f"{count:,} {reason}: {', '.join(self._names[reason])}{', ...' if count > _NAMED else ''}"
            for reason, count in self._counts.items()
        ]
        return f" (skipped {'; '.join(reasons)})" if reasons else ""


def files_in(source: Path, suffixes: Collection[str], skipped: Skipped | None = None) -> list[Path]:
    """The files under a folder that end in one of `suffixes`, such as ".wav", sorted. A file gives itself."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"{source} does not exist. Give a file or a folder.")
    found, skipped, endings = [], skipped or Skipped(), tuple(suffixes)
    for path in _walk(source, {source.resolve()}, skipped):
        if path.name.lower().endswith(endings):
            found.append(path)
        else:
            skipped.add(f"not {' or '.join(endings)}", path.relative_to(source))
    if not found:
        raise InputError(f"There is no {' or '.join(endings)} file in {source} or its folders{skipped}.")
    return found


def all_files(folder: Path) -> list[Path]:
    """Lists also the hidden files, and those that links lead to."""
    return sorted({*folder.rglob("*"), *_walk(folder, {folder.resolve()}, Skipped())})


def _walk(folder: Path, trees: set[Path], skipped: Skipped) -> Iterator[Path]:
    """Follows links that lead out of the `trees`, which are walked anyway. A broken link counts as a file."""
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except PermissionError:
        return skipped.add("unreadable", folder)
    for path in map(folder.joinpath, names):
        if not os.path.isdir(path):
            yield path
            continue
        if path.is_symlink():
            target = path.resolve()
            if not trees.isdisjoint([target, *target.parents]) or folder.resolve().is_relative_to(target):
                continue
            trees.add(target)
        yield from _walk(path, trees, skipped)


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """Unpacks a file whose suffix says so."""
    packer = _PACKERS.get(path.suffix.lower())
    with (packer or io).open(0 if path == STDIN else path, "rb") as file:
        try:
            yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not packer:
                raise
            raise InputError(
                f"{path} is not a whole {packer.__name__} file: {error}. Copy it again."
            ) from None


def in_order(
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result. `pool.map` would hold all of the items at once."""
    waiting: deque[tuple[Item, Future[Result]]] = deque()
    for item in items:
        waiting.append((item, pool.submit(function, item)))
        if len(waiting) > _AHEAD:
            first, future = waiting.popleft()
            yield first, future.result()
    yield from ((item, future.result()) for item, future in waiting)


def identity(path: Path) -> str:
    """Changes when a file is written or replaced. `cp -p` and `touch` can set back only its `mtime`."""
    facts = path.stat()
    return f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns} {facts.st_ino} {facts.st_mode}"


def stamp(paths: Iterable[Path]) -> str:
    """A hash of the files' names and identities, for collections that are too large to read each launch."""
    total = hashlib.sha256()
    for path in paths:
        total.update(os.fsencode(path) + b"\0")
        with suppress(OSError, ValueError):
            total.update(f"{identity(path)}\0".encode())
    return total.hexdigest()


class SourceDigest:
    """A hash of the files that inexact data is made from, for a resume to compare."""

    def __init__(self) -> None:
        self._total = hashlib.sha256()

    def add(self, path: Path) -> None:
        if os.path.isfile(path) and os.access(path, os.R_OK):
            self._total.update(sha256(path))

    def write(self, path: Path) -> None:
        path.write_text(self._total.hexdigest())
