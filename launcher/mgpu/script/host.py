"""Running a script as `python` would, inside a rank whose output travels as events."""

import atexit
import gc
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mgpu.errors import MgpuError
from mgpu.script.request import Request

_CHUNK = 512
"""Bytes in an event. Even escaped, it fits one write to a pipe, so the lines of ranks do not mix."""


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


def execute(request: Request, passing: type[Exception] = MgpuError) -> int:
    """Returns the exit status. mgpu's own errors, and `passing`, are raised."""
    os.chdir(request.folder)
    path = os.path.abspath(request.words[0])
    sys.argv[:], sys.path[:0] = request.words, [os.path.dirname(os.path.realpath(path))]
    try:
        runpy.run_path(request.words[0], run_name="__main__")
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            print(end.code, file=sys.stderr)
        return end.code or 0 if isinstance(end.code, int | None) else 1
    except (MgpuError, passing):
        raise
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != request.words[0]:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def wind_up() -> None:
    """What Python does as it exits, which a rank otherwise skips: threads, exit handlers and open files."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    gc.collect()
