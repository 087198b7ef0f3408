"""Finding a corpus's files, and accounting for those that cannot be used."""

from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from mgpu.errors import InputError

_NAMED = 5


def files_in(source: Path, suffixes: Collection[str]) -> list[Path]:
    """The files under a folder that end in one of `suffixes`, such as ".wav", sorted. A file gives itself."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f"{source} does not exist. Give a file or a folder.")
    endings = tuple(suffix.lower() for suffix in suffixes)
    found = sorted(
        path
        for path in source.rglob("*")
        if path.name.lower().endswith(endings)
        and not any(part.startswith(".") for part in path.relative_to(source).parts)
        and not path.is_dir()  # A broken link stays, so that its reader reports it.
    )
    if not found:
        raise InputError(f"There is no {' or '.join(endings)} file in {source} or its folders.")
    return found


class Skipped:
    """Counts what was left out, by reason, and keeps the first few names."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._names: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, name: str | Path) -> None:
        self._counts[reason] += 1
        if self._counts[reason] <= _NAMED:
            self._names[reason].append(str(name))

    def __str__(self) -> str:
        """A remark to append to a sentence. Empty if nothing was skipped."""
        reasons = [
            f"{count:,} {reason}: {', '.join(self._names[reason])}{', ...' if count > _NAMED else ''}"
            for reason, count in self._counts.items()
        ]
        return f" (skipped {'; '.join(reasons)})" if reasons else ""
