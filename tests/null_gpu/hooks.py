"""Changing a module as soon as it is imported, without importing it, and so TensorFlow, any sooner."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Change = Callable[[ModuleType], None]


class _Finder:
    def __init__(self) -> None:
        self.changes: dict[str, list[Change]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.changes else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            execute(module)
            for change in self.changes[name]:
                change(module)

        spec.loader.exec_module = execute_and_change
        return spec


_FINDER = _Finder()


def after_import(name: str) -> Callable[[Change], None]:
    """Decorates a function that is given the module of this name."""

    def register(change: Change) -> None:
        if name in sys.modules:
            change(sys.modules[name])
            return
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        _FINDER.changes.setdefault(name, []).append(change)

    return register
