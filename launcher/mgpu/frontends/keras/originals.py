"""Undoing what a script did to files, when mgpu stops it before it has trained."""

import functools
import inspect
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR
_SYSTEM = (Path("/dev"), Path("/proc"), Path("/sys"))
_DOWNLOADS = {".cache", ".keras", "tensorflow_datasets"}
"""The folders in which libraries keep them."""
_GFILE_CHANGES = {"remove": slice(1), "rmtree": slice(1), "rename": slice(2), "copy": slice(1, 2)}
"""For each function: the arguments that name what it changes."""


def _absolute(name: Any, folder: int = -1) -> Path:
    """The path's own last part may be a link. `folder` is a descriptor that it is relative to."""
    path = Path(os.readlink(f"/proc/self/fd/{folder}") if folder >= 0 else ".", os.fsdecode(name))
    return path.parent.resolve() / path.name


class Originals:
    """Copies of files from before their first change, each under its whole path inside `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._seen: set[Path] = set()
        self._new: list[Path] = []
        self.keeping = False
        self.removes_new = False
        """Whether `restore` also removes what has been created, except for downloads."""

    def watch(self) -> None:
        """Hears of every change that Python, h5py or `tf.io.gfile` is about to make."""
        import h5py
        import tensorflow as tf

        for name, changed in _GFILE_CHANGES.items():
            setattr(tf.io.gfile, name, self._keeping(getattr(tf.io.gfile, name), changed, name == "copy"))
        for writer in (tf.io.gfile.GFile, tf.io.TFRecordWriter):
            writer.__init__ = self._keeping(writer.__init__, slice(1, 2), follows_links=True)

        open_h5 = h5py.File.__init__

        def open_and_keep(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            if mode != "r":
                self._hear("open", (name, mode, _WRITING))
            open_h5(file, name, mode, *args, **kwargs)

        h5py.File.__init__ = open_and_keep
        sys.addaudithook(self._hear)

    def _keeping(self, change: Callable[..., Any], changed: slice, follows_links: bool) -> Callable[..., Any]:
        """Wraps a function whose `changed` arguments name files. It changes none if its `mode` is to read."""

        @functools.wraps(change)
        def keep_and_change(*args: Any, **kwargs: Any) -> Any:
            if self.keeping:
                call = inspect.signature(change).bind(*args, **kwargs)
                call.apply_defaults()
                for name in call.args[changed] if call.arguments.get("mode") not in ("r", "rb") else ():
                    self._keep(_absolute(name).resolve() if follows_links else _absolute(name))
            return change(*args, **kwargs)

        return keep_and_change

    def _hear(self, event: str, details: tuple[Any, ...]) -> None:
        if not (self.keeping and details and isinstance(details[0], str | bytes | os.PathLike)):
            return
        if (event == "open" and details[2] & _WRITING) or event == "os.truncate":
            if not (path := _absolute(details[0]).resolve()).is_dir():  # `tempfile` opens its folder.
                self._keep(path)
        elif event in ("os.remove", "os.rmdir"):
            self._keep(_absolute(*details), removed=True)
        elif event == "os.mkdir" and not os.path.lexists(path := _absolute(details[0], details[2])):
            self._keep(path)
        elif event == "os.rename":
            source, target, source_folder, target_folder = details
            self._keep(_absolute(source, source_folder))
            self._keep(_absolute(target, target_folder))

    def _keep(self, path: Path, removed: bool = False) -> None:
        ignored = "__pycache__" in path.parts or any(map(path.is_relative_to, (self._folder, *_SYSTEM)))
        if ignored or path in self._seen:
            return
        self._seen.add(path)
        copy = self._folder / path.relative_to("/")
        if path.is_symlink() or path.is_file():
            self._folder.mkdir(mode=0o700, exist_ok=True)
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                if removed and not path.is_symlink() and path.stat().st_dev == copy.parent.stat().st_dev:
                    copy.hardlink_to(path)  # This takes no time and no room.
                    return
            except OSError:  # Not every file system has links.
                pass
            try:
                shutil.copy2(path, copy, follow_symlinks=False)
            except BaseException:  # Half a copy must never be put back.
                copy.unlink(missing_ok=True)
                self._seen.remove(path)
                raise
        elif path.is_dir():
            self._folder.mkdir(mode=0o700, exist_ok=True)
            copy.mkdir(parents=True, exist_ok=True)
            for entry in path.iterdir():
                self._keep(entry)
        elif not os.path.lexists(path) and _DOWNLOADS.isdisjoint(path.parts):
            self._new.append(path)

    def restore(self) -> None:
        self.keeping = False
        for path in sorted(self._new, reverse=True) if self.removes_new else ():
            with suppress(OSError):  # A folder stays if it holds what another program has written.
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        for copy in sorted(self._folder.rglob("*")):
            path = "/" / copy.relative_to(self._folder)
            if copy.is_dir() and not copy.is_symlink():
                path.mkdir(exist_ok=True)
                continue
            if copy.is_symlink():
                path.unlink(missing_ok=True)
            shutil.move(copy, path)
        self.discard()

    def discard(self) -> None:
        self.keeping = False
        self._seen.clear()
        self._new.clear()
        if self._folder.exists():
            shutil.rmtree(self._folder)
