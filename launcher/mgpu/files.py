"""The cache folder, and writing files that readers see whole or not at all."""

import hashlib
import itertools
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from mgpu.errors import MgpuError

_SMALL = 16 << 20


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


def unused(path: Path) -> Path:
    """`path` with the first number that makes it a new file, in a folder that then exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(candidate for candidate in numbered if not candidate.exists())


def read_small(path: Path) -> bytes:
    """Raises ValueError for what is no file of a sane size, as in a run folder that came from elsewhere."""
    if not path.is_file() or path.stat().st_size > _SMALL:
        raise ValueError(f"{path} is missing, or is not a file of at most {_SMALL >> 20} MiB")
    return path.read_bytes()


def write_whole(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def sync(folder: Path) -> None:
    """Makes the names in a folder survive a power cut, where the file system offers that."""
    handle = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(handle)
    os.close(handle)


@contextmanager
def writing(folder: Path, kind: type[MgpuError] = MgpuError) -> Iterator[None]:
    """Explains a full disk or a missing permission."""
    try:
        yield
    except OSError as error:
        raise kind(
            f"Cannot write to {folder}: {error.strerror or error}. No checkpoint was harmed. "
            "Make room or allow writing, and launch again."
        ) from None
