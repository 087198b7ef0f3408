"""Running a user's script as `python` would."""

import atexit
import ctypes
import gc
import io
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from mgpu.errors import MgpuError

_own_main: list[ModuleType] = []
"""Keeps this process's own module alive, once the script has taken its name."""


def _run(path: str, main: ModuleType) -> int:
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except MgpuError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def execute(words: list[str], waits_after_failure: bool = True) -> int:
    """Returns the exit status, once the script's threads and exit handlers have run. Raises mgpu's errors."""
    path = os.path.abspath(words[0])
    sys.argv[:], sys.path[:0] = words, [os.path.dirname(os.path.realpath(path))]
    main = ModuleType("__main__")  # It stays, for the script's threads and exit handlers.
    main.__file__, _own_main[:] = path, [sys.modules["__main__"]]
    sys.modules["__main__"] = main
    status = _run(path, main)
    if waits_after_failure or not status:
        with suppress(KeyboardInterrupt):
            sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    return status


def flush_files() -> None:
    """For a process that is about to skip Python's exit. Files that wrap others come first."""
    files = [x for x in gc.get_objects() if issubclass(type(x), io.IOBase)]
    for file in sorted(files, key=lambda x: (not isinstance(x, io.TextIOBase), type(x).__module__ == "_io")):
        with suppress(OSError, ValueError):  # It is closed, or was never for writing.
            file.flush()
    ctypes.CDLL(None).fflush(None)
