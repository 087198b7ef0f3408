"""The cache folder, and writing files that readers see whole or not at all."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path

from platformdirs import user_cache_path


def cache_path(kind: str, *key: object) -> Path:
    """Where the cached result for `key` belongs. Deleting the cache is always safe between runs."""
    folder = Path(os.environ.get("MGPU_CACHE") or user_cache_path("mgpu")).absolute() / kind
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    text = json.dumps(key, sort_keys=True, default=str)
    return folder / hashlib.sha256(text.encode()).hexdigest()[:24]


def digest(*paths: Path) -> str:
    """A hash of the files' contents."""
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def stamp(paths: Iterable[Path]) -> str:
    """A hash of the files' names, sizes and times, for collections that are too large to read each launch."""
    facts = [(str(path), path.exists() and (path.stat().st_size, path.stat().st_mtime_ns)) for path in paths]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def unused(path: Path) -> Path:
    """`path` with the first number that makes it a new file, in a folder that then exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(candidate for candidate in numbered if not candidate.exists())


def write_whole(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    with temporary.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
