"""Undoing what a script did to existing files, when mgpu stops it before it has trained."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR
_SYSTEM = (Path("/dev"), Path("/proc"), Path("/sys"))


def _absolute(name: Any, folder: int = -1) -> Path:
    """The path's own last part may be a link. `folder` is a descriptor that it is relative to."""
    path = Path(os.readlink(f"/proc/self/fd/{folder}") if folder >= 0 else ".", os.fsdecode(name))
    return path.parent.resolve() / path.name


class Originals:
    """Copies of files from before their first change, each under its whole path inside `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._seen: set[Path] = set()
        self.keeping = False

    def watch(self) -> None:
        """Hears of every change that Python or h5py is about to make."""
        import h5py

        open_h5 = h5py.File.__init__

        def open_and_keep(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            if mode != "r":
                self._hear("open", (name, mode, _WRITING))
            open_h5(file, name, mode, *args, **kwargs)

        h5py.File.__init__ = open_and_keep
        sys.addaudithook(self._hear)

    def _hear(self, event: str, details: tuple[Any, ...]) -> None:
        if not (self.keeping and details and isinstance(details[0], str | bytes | os.PathLike)):
            return
        if (event == "open" and details[2] & _WRITING) or event == "os.truncate":
            if not (path := _absolute(details[0]).resolve()).is_dir():  # `tempfile` opens its folder.
                self._keep(path)
        elif event in ("os.remove", "os.rmdir"):
            self._keep(_absolute(*details), removed=True)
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

    def restore(self) -> None:
        self.keeping = False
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
        if self._folder.exists():
            shutil.rmtree(self._folder)
