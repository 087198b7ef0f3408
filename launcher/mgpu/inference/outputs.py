"""The files that `mgpu generate` writes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mgpu.files import filling, unused


@contextmanager
def new_file(pattern: Path) -> Iterator[Path]:
    """A numbered file to fill, which no other process can take too. It is removed if filling it fails."""
    with filling(pattern.parent):
        path = _create(pattern)
        try:
            yield path
        except BaseException:
            path.unlink(missing_ok=True)
            raise


def _create(pattern: Path) -> Path:
    while True:
        path = unused(pattern)
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
