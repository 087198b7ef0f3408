"""The files that `Task.learn` wrote, such as dictionaries, as the cache and a run's `data` folder hold them.

A fine-tuned run also holds its base's, in a folder of their own. So it resumes without the base.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter

from mgpu.errors import InputError
from mgpu.files import digest, read_small, write_whole

LIST = "learnt.txt"
INHERITED = "inherited"
_SUFFIXES = (".json", ".model")
"""Files with these suffixes are always kept. Runs without a list kept no others."""


def _listed(folder: Path) -> set[str]:
    if not (folder / LIST).exists():
        return set()
    try:
        return TypeAdapter(set[str]).validate_json(read_small(folder / LIST))
    except ValueError:
        raise InputError(f"{folder / LIST} is not the list that mgpu wrote there. Copy it again.") from None


def learnt_files(folder: Path) -> list[Path]:
    listed = _listed(folder)
    found = sorted(path for path in folder.glob("*") if path.name in listed or path.suffix in _SUFFIXES)
    if missing := listed - {path.name for path in found}:
        raise InputError(
            f"{folder} lacks {', '.join(sorted(missing))}. Copy the run again, with all its files."
        )
    return found


def write_list(folder: Path, paths: Iterable[Path]) -> None:
    names = sorted({path.name for path in paths})
    write_whole(folder / LIST, TypeAdapter(list[str]).dump_json(names).decode())


def copy_learnt(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in learnt_files(source):
        shutil.copyfile(path, target / path.name)


def inheritable(folder: Path) -> dict[str, str]:
    """The name and hash of each file that a fine-tuned run takes from `folder`. A stored split is not one."""
    listed, found = _listed(folder), {}
    for path in learnt_files(folder):
        if path.is_symlink() or not path.is_file():
            raise InputError(
                f"{path} is a link or a special file, which mgpu did not put there. Copy it there."
            )
        if path.name in listed or path.name.partition(".")[0] not in ("train", "valid"):
            found[path.name] = digest(path)
    return found


def copy_inheritable(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    copies = [target / name for name in inheritable(source)]
    for copy in copies:
        copy.unlink(missing_ok=True)  # A link there would carry the writing to whatever it points at.
        shutil.copyfile(source / copy.name, copy)
    write_list(target, copies)


def inherited_in(folder: Path) -> Path | None:
    """Where a run's `data` folder, or a prepared one, has its base's files. None if it has no base."""
    return folder / INHERITED if (folder / INHERITED / LIST).exists() else None


def keep_learnt(prepared: Path, target: Path) -> None:
    """Fills the `data` folder of a run without checkpoints, in place of what an earlier launch left there."""
    for folder in (target / INHERITED, target):
        listed = _listed(folder)
        for path in [path for path in folder.glob("*") if path.name in listed]:
            path.unlink()
        (folder / LIST).unlink(missing_ok=True)
    copy_learnt(prepared, target)
    shutil.copyfile(prepared / LIST, target / LIST)
    if base := inherited_in(prepared):
        copy_inheritable(base, target / INHERITED)
