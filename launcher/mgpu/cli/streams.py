"""Standard output and error that never end a launch, whatever becomes of their pipe, terminal or disk."""

import errno
import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from mgpu.errors import MgpuError

_READER_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET, errno.EBADF)


class _LossyFile(io.FileIO):
    """Drops what it cannot write."""

    error: OSError | None = None
    """The first one that cost output which somebody may want."""

    def write(self, data: Any) -> int:
        try:
            while (count := super().write(data)) is None:  # Another program has made it non-blocking.
                select.select([], [self], [])
            return count
        except OSError as error:
            if error.errno not in _READER_GONE:
                self.error = self.error or error
            return len(data)


def _lossy(stream: TextIO | None) -> tuple[TextIO, _LossyFile]:
    """Python has no stream for a descriptor that was closed before it started."""
    raw = _LossyFile(stream.fileno(), "w", closefd=False) if stream else _LossyFile(os.devnull, "w")
    encoding = stream.encoding if stream else None
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True), raw


@contextmanager
def output_may_close() -> Iterator[None]:
    """Lasts for the rest of the process, so that the last message and the exit status are safe too."""
    sys.stdout, results = _lossy(sys.stdout)
    sys.stderr, _ = _lossy(sys.stderr)
    try:
        yield
    except SystemExit as end:
        if end.code:
            raise
    sys.stdout.flush()
    if results.error:
        raise MgpuError(f"The launch has finished, but its output was lost: {results.error.strerror}.")
