"""The failures that mgpu explains to its user without a traceback."""

import difflib
from collections.abc import Iterable


class MgpuError(Exception):
    """A failure while training. The message names the cause."""

    exit_status = 1


class InputError(MgpuError):
    """Bad input, or a model that does not fit. The message names the cause and the fix."""

    exit_status = 2


class DiskFull(MgpuError):
    """A write found no room. The message names the path."""


def near_miss(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or lists them all."""
    known = sorted(known)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."
