"""What the command asks of the script's process. Free of TensorFlow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from mgpu.errors import MgpuError
from mgpu.frontends.python import Program
from mgpu.plan.copies import AnyPlan
from mgpu.recipe.settings import Parallel
from mgpu.run.fit_checkpoints import FitCheckpoints


class Halt(BaseException):
    """Ends the script, past its own `except Exception`."""

    def __init__(self, error: MgpuError | None = None, plan: AnyPlan | None = None) -> None:
        """A dry run ends without an `error`, and perhaps with a plan to show."""
        self.error, self.plan = error, plan


@dataclass(frozen=True)
class Request:
    """A script's launch, and the ways to its user."""

    program: Program
    pins: Parallel
    dry_run: bool
    """Stop at the first training step, once it is planned."""
    checkpoints: FitCheckpoints
    """Its calls of `fit` go on from any that are there."""
    note: Callable[[str], None]
    announce: Callable[[str, AnyPlan], None]
    """Tells which plan the named model trains with."""
    leave: Callable[[Halt], NoReturn]
    """Ends the process at once."""
    horovod: Callable[[], NoReturn]
    """Runs the script on every rank instead."""
