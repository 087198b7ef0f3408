"""Which files and environment variables the profiler read, and whether they have changed since.

A model can depend on any module, file or variable, so they are observed and not guessed. As a program, this
runs the profiler, and logs each of them to the file that its argument names.
"""

import hashlib
import importlib.util
import json
import os
import stat
import sys
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

_KERNELS_OWN = ("/proc/", "/sys/", "/dev/")


def file_stamp(path: str | Path) -> str:
    """Changes with every write, even one that restores the file's size and modification time."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return "missing"
    if not stat.S_ISREG(status.st_mode):
        return "not a file"
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _variable_stamp(name: str) -> str:
    """A hash, since a variable may hold a secret."""
    return hashlib.sha256(repr(os.environ.get(name)).encode()).hexdigest()[:16]


class Inputs(BaseModel):
    """The stamp of each file and each variable, as it was read."""

    files: dict[str, str]
    variables: dict[str, str]

    @classmethod
    def from_log(cls, log: Path) -> Self:
        """Profiling changes its own environment, so the variables' values are taken from this process."""
        files, variables, written = dict[str, str](), dict[str, str](), set[str]()
        for kind, name, stamp in map(json.loads, log.read_text().splitlines()):
            if kind == "read":
                files.setdefault(name, stamp)
            elif kind == "written":
                written.add(name)
            else:
                variables[name] = _variable_stamp(name)
        return cls(files={name: files[name] for name in files.keys() - written}, variables=variables)

    def unchanged(self) -> bool:
        same_files = all(file_stamp(name) == stamp for name, stamp in self.files.items())
        return same_files and all(_variable_stamp(name) == stamp for name, stamp in self.variables.items())


def _source(path: str) -> str:
    """Python opens a module's bytecode in place of the module."""
    if not path.endswith(".pyc"):
        return path
    try:
        return importlib.util.source_from_cache(path)
    except ValueError:
        return path


def _observe(log: str) -> None:
    """Each entry is one write to the end of the log, so forked workers can share it."""
    handle = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(kind: str, name: str, stamp: str = "") -> None:
        os.write(handle, f"{json.dumps([kind, name, stamp])}\n".encode())

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        path, flags = os.path.join(os.getcwd(), os.fsdecode(arguments[0])), arguments[2]
        if flags & (os.O_EXCL | os.O_TRUNC):  # Such as the modules that AutoGraph writes and imports.
            note("written", path)
        elif flags & os.O_ACCMODE != os.O_WRONLY and not path.startswith(_KERNELS_OWN):
            note("read", _source(path), file_stamp(_source(path)))

    class _ObservedEnvironment(os._Environ):
        def __getitem__(self, name: str) -> str:
            note("variable", name)
            return super().__getitem__(name)

    os.environ.__class__ = _ObservedEnvironment
    sys.addaudithook(on_event)


if __name__ == "__main__":
    _observe(sys.argv[1])
    from mgpu.plan.profiler import main

    main()
