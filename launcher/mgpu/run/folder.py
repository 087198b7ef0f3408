"""The run folder: opening it, claiming it, and recording a launch in it."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from mgpu.data.learnt import keep_learnt
from mgpu.data.prepared import Prepared
from mgpu.errors import InputError
from mgpu.files import read_small, write_whole, writing
from mgpu.recipe.load import SECTIONS, Recipe, Sections, check, split_override, to_yaml
from mgpu.recipe.overrides import Earlier, Overrides, ask_again, flat, lineage, named_code
from mgpu.recipe.settings import STORED
from mgpu.recipe.syntax import parse_yaml
from mgpu.run.checkpoints import CHECKPOINTED, FORMAT, WEIGHTS, Checkpoints, verify

_MARKER = "run.json"
_LOCK_SECONDS = 4
"""The ranks of a launcher that was just killed hold the lock for a moment longer."""


class Marker(BaseModel):
    """The contents of run.json. Older runs have only its first two keys."""

    format: int = FORMAT
    data: str = ""
    """The digest of all the prepared data."""
    training: str | None = None
    """The digest without the validation data."""
    overrides: Overrides | None = None
    scale: str = ""
    """Identifies how validation scores. Two scores compare only if they have the same scale."""
    earlier_scale: str = ""
    """The scale of the checkpoints that do not name theirs."""


def read_marker(run: Path) -> Marker | None:
    """None if the folder is not a run. Other tools write a run.json too."""
    try:
        if text := read_small(run / _MARKER):
            marker = Marker.model_validate_json(text)
            return marker if {"format", "data"} <= marker.model_fields_set else None
    except ValueError:
        return None
    return Marker() if (run / ".lock").exists() or len([*run.iterdir()]) == 1 else None


def stored_sections(run: Path) -> Sections:
    """The run's recipe as plain data: checking it would import the module that it names."""
    path = run / "recipe.yaml"
    try:
        stored = parse_yaml(read_small(path), path)
        return {name: dict(stored[name]) for name in SECTIONS}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is missing, or is not the recipe that mgpu wrote there.") from None


def require_asked(path: Path, overrides: Sequence[str]) -> None:
    """A run's own recipe, launched or extended, runs only the code that the user names again."""
    named = {split_override(override)[0] for override in overrides}
    for file, values in lineage(path):
        if not (file.parent / _MARKER).exists():
            named |= set(values)
        elif unasked := {key: code for key, code in named_code(values).items() if key not in named}:
            raise ask_again(unasked, f"{file} belongs to a run")


def _run_of(checkpoint: Path) -> Path:
    """`checkpoints` may be a link, and then only the path as it was written leads back to the run."""
    real, written = checkpoint.resolve(), Path(os.path.abspath(checkpoint)).parent.parent
    if (written / _MARKER).exists() and (written / "checkpoints").resolve() == real.parent:
        return written
    return real.parent.parent


@dataclass(frozen=True)
class Saved:
    """A trained model, which needs nothing outside its run folder."""

    recipe: Recipe
    run: Path
    checkpoint: Path

    @classmethod
    def open(cls, path: Path, trust: bool) -> Self:
        """`path` is a checkpoint's folder, or a run, which stands for its best or latest checkpoint."""
        chosen = (path / "progress.json").exists()
        run = _run_of(path) if chosen else path
        if not (run / _MARKER).exists():
            raise InputError(f"{path} is not an mgpu run. Name the folder that `mgpu launch` wrote.")
        sections = stored_sections(run)
        if "model.name" in (named := named_code(flat(sections))) and not trust:
            code = " from ".join(text for key, text in named.items() if key.startswith("model."))
            raise InputError(
                f"This run needs the Python code {code}. To import it, put --trust before {path}."
            )
        if chosen:
            verify(path, WEIGHTS)
        checkpoint = path.resolve() if chosen else Checkpoints(run / "checkpoints").preferred()
        return cls(check(sections, STORED), run, checkpoint)

    @property
    def learnt(self) -> Path:
        return self.run / "data"


class RunFolder:
    """A folder that has been checked as fit for a launch to write into."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        if self._used() and read_marker(self.path) is None:
            raise InputError(f"{self.path} holds files that are not an mgpu run. Choose another --out.")
        nearest = next(folder for folder in (self.path, *self.path.parents) if os.path.lexists(folder))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise InputError(f"Cannot write to {nearest}. Choose another --out.")
        # These are written in place, so a link would carry the writing to whatever it points at.
        own = [self.path / name for name in (".lock", CHECKPOINTED, _MARKER, "logs", "data", "tensorboard")]
        for path in [*own, *self.path.glob("logs/*"), *self.path.glob("data/*")]:
            if path.is_symlink() or (path.exists() and not (path.is_file() or path.is_dir())):
                raise InputError(
                    f"{path} is a link or a special file, which mgpu did not put there. Remove it."
                )
        self.require_checkpoints()
        self.checkpoints.require_unshared()

    def _used(self) -> bool:
        """A new run's folder may hold the link to where its checkpoints are to go."""
        if not self.path.is_dir():
            return self.path.exists()
        names = [path.name for path in self.path.iterdir()]
        if names == ["checkpoints"] and self.checkpoints.folder.is_symlink():
            return bool(self.checkpoints.steps())
        return bool(names)

    @property
    def marker(self) -> Marker:
        return read_marker(self.path) or Marker()

    def _has_metrics(self) -> bool:
        metrics = self.path / "metrics.jsonl"
        return metrics.is_file() and metrics.stat().st_size > 0

    def require_checkpoints(self) -> None:
        """A run whose checkpoints are out of sight, as on an unmounted disk, must not start again."""
        folder = self.checkpoints.folder
        self.checkpoints.require_reachable()
        # An older run did not note its first checkpoint, but nobody links a folder for none.
        linked = folder.is_symlink() and self.marker.overrides is None and self._has_metrics()
        if (linked or (self.path / CHECKPOINTED).exists()) and not self.checkpoints.steps():
            raise InputError(
                f"The run in {self.path} had checkpoints, but {folder.resolve()} holds none. "
                "Put them back or mount their disk, or start a new run with --out."
            )

    def earlier(self) -> Earlier | None:
        """None unless the run has trained."""
        if not (self.checkpoints.steps() or (self._has_metrics() and self.marker.data)):
            return None
        return Earlier(self.path / "recipe.yaml", stored_sections(self.path), self.marker.overrides)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other launches out. The kernel drops the lock however this process ends."""
        with writing(self.path, InputError):
            self.path.mkdir(parents=True, exist_ok=True)
            if not (self.path / _MARKER).exists():
                (self.path / _MARKER).touch()
            lock = (self.path / ".lock").open("a")
        with lock:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _locked(lock.fileno()):
                if time.monotonic() > deadline:
                    raise InputError(
                        f"Another launch is using {self.path}. Stop it, or choose another --out."
                    )
                time.sleep(0.1)
            os.set_inheritable(lock.fileno(), True)
            yield

    @contextmanager
    def recording(
        self, recipe: Recipe, data: Prepared, marker: Marker, trained: Callable[[], bool]
    ) -> Iterator[None]:
        """Writes a launch's settings for its ranks, and takes them back unless it has `trained`."""
        paths = [self.path / name for name in ("recipe.yaml", _MARKER, "plan.json")]
        resuming = bool(self.checkpoints.steps())
        before = {path: (path.read_bytes(), path.stat()) for path in paths if resuming and path.is_file()}
        try:
            with writing(self.path, InputError):
                (self.path / "logs").mkdir(exist_ok=True)
                self.checkpoints.note_owner()
                if resuming:
                    (self.path / CHECKPOINTED).touch()
                else:
                    keep_learnt(data.folder, self.path / "data")
                write_whole(self.path / _MARKER, marker.model_dump_json())
                write_whole(self.path / "recipe.yaml", to_yaml(recipe.sections()))
            yield
        finally:
            for path, (content, facts) in before.items():
                if not trained() and path.read_bytes() != content:
                    with suppress(OSError):  # It would hide the error that ends the launch.
                        write_whole(path, content)
                        os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def _locked(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
