"""Running a user's script or module as `python` would."""

import atexit
import ctypes
import gc
import io
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

from mgpu.errors import InputError, MgpuError

_own_main: list[ModuleType] = []
"""Keeps this process's own module alive, once the script has taken its name."""


def names_python(word: str) -> bool:
    return re.fullmatch(r"python[\d.]*", Path(word).name) is not None


@dataclass(frozen=True)
class Program:
    """What follows `python` on a command line."""

    target: str
    """A script's file, or a module's name."""
    arguments: tuple[str, ...]
    is_module: bool
    unbuffered: bool

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        rest = list(words)
        if unbuffered := rest[:1] == ["-u"]:
            del rest[0]
        if is_module := rest[:1] == ["-m"]:
            del rest[0]
        if not rest or rest[0].startswith("-"):
            raise InputError(
                f"`python {' '.join(words[:3])}` names no program that mgpu can run. "
                "Write [python [-u]] SCRIPT.py, or [python [-u]] -m MODULE."
            )
        return cls(rest[0], tuple(rest[1:]), is_module, unbuffered)

    @property
    def words(self) -> list[str]:
        flags = {"-u": self.unbuffered, "-m": self.is_module}
        return [*(flag for flag, given in flags.items() if given), self.target, *self.arguments]

    @property
    def name(self) -> str:
        """The name of its run folder."""
        return self.target if self.is_module else Path(self.target).stem

    def require_present(self) -> None:
        """Looks no further than a module's package, since importing that would run it."""
        package = self.target.partition(".")[0]
        if not self.is_module and not Path(self.target).is_file():
            raise InputError(f"There is no script {self.target}.")
        if self.is_module and not (package and PathFinder.find_spec(package, [os.getcwd(), *sys.path])):
            raise InputError(f"There is no module {self.target}.")


def _load_script(program: Program) -> tuple[ModuleType, CodeType]:
    path = os.path.abspath(program.target)
    sys.argv[:] = [program.target, *program.arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main = ModuleType("__main__")
    main.__file__ = path
    return main, compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)


def _load_module(program: Program) -> tuple[ModuleType, CodeType]:
    sys.argv[:] = ["-m", *program.arguments]
    sys.path.insert(0, os.getcwd())
    name = program.target
    spec: Any = find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = find_spec(name := f"{name}.__main__")
    if not spec:
        raise InputError(f"There is no module {name}.")
    main = module_from_spec(spec)
    main.__name__, sys.argv[0] = "__main__", spec.origin
    return main, spec.loader.get_code(name)


def _unbuffer() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        stream.flush()
        raw = io.FileIO(stream.fileno(), "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, stream.errors, write_through=True))


def _run(program: Program) -> int:
    try:
        main, code = (_load_module if program.is_module else _load_script)(program)
        _own_main[:] = [sys.modules["__main__"]]
        sys.modules["__main__"] = main  # It stays, for the script's threads and exit handlers.
        exec(code, vars(main))
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except MgpuError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_name != "<module>":
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def execute(program: Program, waits_after_failure: bool = True) -> int:
    """Returns the exit status, once the script's threads and exit handlers have run. Raises mgpu's errors."""
    if program.unbuffered:
        _unbuffer()
    status = _run(program)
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
