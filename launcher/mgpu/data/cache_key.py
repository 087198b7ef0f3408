"""What prepared data depends on: the contents of the task's files, and the code that reads them."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import mgpu
from mgpu.data.sources import all_files, stamp
from mgpu.files import digest
from mgpu.model import Task


def fingerprint(value: Any) -> Any:
    """`value` with each path in it, at any depth, replaced by a hash of what lies there."""
    match value:
        case Path() if value.is_file():
            return digest(value)
        case Path() if value.is_dir():
            return stamp(all_files(value))
        case BaseModel() | Mapping():
            return fingerprint(list(dict(value).items()))
        case list() | tuple():
            return [fingerprint(item) for item in value]
        case set() | frozenset():
            return fingerprint(sorted(value, key=str))
    return value


def preparing_code(task: Task) -> list[Path]:
    """The source files that may have a part in preparing the task's data."""
    root = Path(mgpu.__file__).parent
    return [*sorted(root.glob("data/*.py")), *sorted(root.glob("models/**/*.py")), *user_code(task)]


def user_code(task: Task) -> list[Path]:
    """The source files of a user's model, and of all that they import besides installed libraries.

    Imports are read from the source, so those inside functions count, and nothing is run.
    """
    classes = [*type(task).__mro__, type(task.model), type(task.data)]
    modules = [kind.__module__ for kind in classes]
    if ":" in task.model.name:
        modules.append(task.model.name.partition(":")[0])
    own = {_package(module) for module in modules} - sys.stdlib_module_names
    waiting, seen, found = sorted(own), {mgpu.__name__, "__main__", *sys.stdlib_module_names}, []
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        for path in _sources(name, also_installed=name in own):
            found.append(path)
            waiting += map(_package, _imports(path))
    return sorted(found)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _sources(name: str, also_installed: bool) -> Iterator[Path]:
    """The files of a top-level module or package."""
    try:
        spec: ModuleSpec | None = importlib.util.find_spec(name)
    except ValueError:  # A module that was made in memory.
        return
    if spec is None:
        return
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    for place in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
        if also_installed or not any(map(place.is_relative_to, libraries)):
            paths = place.rglob("*.py") if spec.submodule_search_locations else [place]
            yield from filter(Path.is_file, paths)


def _imports(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # A compiled module, or a file that nothing could import.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
