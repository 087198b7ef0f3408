"""The compiled programs on disk, which later launches and a host's other ranks load instead of compiling."""

import fcntl
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def turn(folder: Path | None, key: str) -> Iterator[None]:
    """Ranks with the same key go one at a time, so that the first compiles and the others find its programs.

    Each key locks one byte of one empty file. Where the file system has no locks, all ranks compile.
    """
    if folder is None:
        yield
        return
    with (folder / "lock").open("a") as file:
        with suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_EX, 1, zlib.crc32(key.encode()))
        yield
