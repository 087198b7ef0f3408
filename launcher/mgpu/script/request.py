"""What the launcher tells the ranks about a script. Free of TensorFlow."""

from pathlib import Path

from pydantic import BaseModel

from mgpu.plan.hardware import Hardware
from mgpu.recipe.settings import Parallel


class Request(BaseModel):
    words: list[str]
    """The script's file, then its arguments."""
    folder: Path
    """The working directory."""
    stdin: Path
    """The launcher's standard input, as a path on its host."""
    horovod: bool
    """It runs on every rank, and does its own communication."""
    pins: Parallel
    hardware: Hardware
    dry_run: bool
    """Stop at the first `fit`, once its plan is shown."""
    originals: Path
    """Where files are kept that may have to be put back. See `mgpu.script.originals`."""
    failures: int = 0
    """Times that the first step has run out of memory. Each halves the room that the plan may work in."""


class Halt(BaseException):
    """Ends the script, past its own `except Exception`. Holds an error, or the reason for the launcher."""
