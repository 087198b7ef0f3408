"""Running a script as `python` would, inside a rank whose output travels as events."""

import atexit
import ctypes
import gc
import io
import os
import signal
import sys
import threading
import traceback
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FunctionType, ModuleType

from mgpu.errors import MgpuError
from mgpu.script.request import Request

_CHUNK = 512
"""Bytes in an event. Even escaped, it fits one write to a pipe, so the lines of ranks do not mix."""
_rank_main: list[ModuleType] = []
"""Keeps the rank's own module alive, once the script has taken its name."""


@contextmanager
def relayed(report: Callable[..., None]) -> Iterator[None]:
    """Sends on whatever this process, its libraries and its children print."""

    def relay(stream: int, source: int) -> None:
        while chunk := os.read(source, _CHUNK):
            report("output", stream=stream, text=chunk.decode("latin-1"))

    logs, threads = {stream: os.dup(stream) for stream in (1, 2)}, []
    for stream in logs:
        source, sink = os.pipe()
        os.dup2(sink, stream)
        os.close(sink)
        threads.append(threading.Thread(target=relay, args=(stream, source), daemon=True))
        threads[-1].start()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for stream, log in logs.items():
            os.dup2(log, stream)
        for thread in threads:
            thread.join(5)  # A child that the script has left running still holds the pipe.


def take_input(path: Path) -> None:
    """Makes it the standard input, unless it cannot be opened, as a socket cannot."""
    with suppress(OSError):
        source = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        os.set_blocking(source, True)
        os.dup2(source, 0)
        os.close(source)


def execute(request: Request, passing: type[Exception] = MgpuError) -> int:
    """Returns the exit status. mgpu's own errors, and `passing`, are raised."""
    os.chdir(request.folder)
    path = os.path.abspath(request.words[0])
    sys.argv[:], sys.path[:0] = request.words, [os.path.dirname(os.path.realpath(path))]
    main = ModuleType("__main__")  # It stays, for the script's threads and exit handlers.
    main.__file__, _rank_main[:] = path, [sys.modules["__main__"]]
    sys.modules["__main__"] = main
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            print(end.code, file=sys.stderr)
        return end.code or 0 if isinstance(end.code, int | None) else 1
    except (MgpuError, passing):
        raise
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _open_files() -> list[io.IOBase]:
    """Those that wrap others come first."""
    files = [x for x in gc.get_objects() if issubclass(type(x), io.IOBase)]
    return sorted(files, key=lambda x: (not isinstance(x, io.TextIOBase), type(x).__module__ == "_io"))


def flush_files() -> None:
    for file in _open_files():
        with suppress(OSError, ValueError):  # It is closed, or was never for writing.
            file.flush()
    ctypes.CDLL(None).fflush(None)


def _scripts_modules() -> list[ModuleType]:
    """All that are neither installed nor mgpu's."""
    others = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    files = ((module, vars(module).get("__file__") or sys.prefix) for module in modules)
    own = [module for module, file in files if not (file.startswith(others) or "-packages/" in file)]
    return [sys.modules["__main__"], *own]


def _drop_objects(names: dict[str, object]) -> None:
    """Newest first. Modules, classes and functions stay, for finalisers to use."""
    for name in reversed(list(names)):
        if not (isinstance(names[name], ModuleType | type | FunctionType) or name.startswith("__")):
            names[name] = None


def wind_up(threads: bool = True) -> None:
    """What Python does as it exits, which a rank otherwise skips: threads, exit handlers and open files.

    After a failed step, the thread for transfers may never end, so there is no waiting for `threads`.
    """
    if threads:
        with suppress(KeyboardInterrupt):
            threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_files()
    threading.excepthook = lambda _: None  # Daemon threads are about to lose their globals.
    for module in _scripts_modules():
        _drop_objects(vars(module))
    gc.collect()
    # Something still refers to these. A compressed file is whole only once it is closed.
    archives = [x for x in gc.get_objects() if issubclass(type(x), zipfile.ZipFile)]
    for file in (*(x for x in _open_files() if type(x).__module__ in ("gzip", "bz2", "lzma")), *archives):
        with suppress(OSError, ValueError):
            file.close()
    flush_files()
