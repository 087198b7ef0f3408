"""What the command asks of the script's process. Free of TensorFlow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from mgpu.errors import MgpuError
from mgpu.plan.report import Report
from mgpu.recipe.settings import Parallel


class Halt(BaseException):
    """Ends the script, past its own `except Exception`."""

    def __init__(self, error: MgpuError | None = None, report: Report | None = None) -> None:
        """A dry run ends without an `error`, and perhaps with a plan to show."""
        self.error, self.report = error, report


@dataclass(frozen=True)
class Request:
    """A script's launch, and the ways to its user."""

    words: list[str]
    """The script's file, then its arguments."""
    pins: Parallel
    dry_run: bool
    """Stop at the first training step, once it is planned."""
    note: Callable[[str], None]
    announce: Callable[[str, Report], None]
    """Tells which plan the named model trains with."""
    leave: Callable[[Halt], NoReturn]
    """Ends the process at once."""
    horovod: Callable[[], NoReturn]
    """Runs the script on every rank instead."""
