"""The cache folder, and writing files that readers see whole or not at all."""

import errno
import hashlib
import itertools
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from mgpu.errors import DiskFull, MgpuError

_SMALL = 16 << 20
_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT)]


def cache_folder() -> Path:
    return Path(os.environ.get("MGPU_CACHE") or user_cache_path("mgpu")).absolute()


def cache_path(kind: str, *key: object) -> Path:
    """Where the cached result for `key` belongs. Deleting the cache is always safe between runs."""
    folder = cache_folder() / kind
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    text = json.dumps(key, sort_keys=True, default=str)
    return folder / hashlib.sha256(text.encode()).hexdigest()[:24]


def sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def digest(*paths: Path) -> str:
    """A hash of the files' contents."""
    return hashlib.sha256(b"".join(map(sha256, paths))).hexdigest()


def unused(path: Path) -> Path:
    """`path` with the first number that makes it a new file, in a folder that then exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(candidate for candidate in numbered if not os.path.lexists(candidate))


@contextmanager
def new_file(pattern: Path) -> Iterator[Path]:
    """A numbered file to fill, which no other process can take too. It is removed if filling it fails."""
    with filling(pattern.parent):
        while True:
            path = unused(pattern)
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
        try:
            yield path
        except BaseException:
            path.unlink(missing_ok=True)
            raise


def read_small(path: Path) -> bytes:
    """Raises ValueError for what is no file of a sane size, as in a run folder that came from elsewhere."""
    if not path.is_file() or path.stat().st_size > _SMALL:
        raise ValueError(f"{path} is missing, or is not a file of at most {_SMALL >> 20} MiB")
    return path.read_bytes()


def write_whole(path: Path, content: str | bytes) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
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


def full_disk(error: BaseException, folder: Path | None = None) -> DiskFull | None:
    """The explanation of `error`, if it means that a disk is full. `folder` serves where it names no file.

    TensorFlow and other processes pass on only the system's words, and NumPy only how much it wrote.
    """
    text = str(error)
    reason = next((words for words in _NO_ROOM if words in text), None)
    if isinstance(error, OSError) and " requested and " in text:
        reason = _NO_ROOM[0]
    if reason is None or isinstance(error, DiskFull):
        return None
    path = getattr(error, "filename2", None) or getattr(error, "filename", None) or folder
    if path is None:
        return DiskFull(f"A disk is full: {text.strip().splitlines()[-1]}. Make room, and try again.")
    cached = Path(os.fsdecode(path)).is_relative_to(cache_folder())
    advice = "Make room there, or name another cache in MGPU_CACHE" if cached else "Make room there"
    return DiskFull(f"Cannot write to {path}: {reason}. {advice}, and try again.")


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """Explains a full disk, around work that writes into `folder` and may also read other files."""
    try:
        yield
    except Exception as error:
        if full := full_disk(error, folder):
            raise full from None
        raise


@contextmanager
def writing(folder: Path, kind: type[MgpuError] = MgpuError) -> Iterator[None]:
    """Explains a full disk or a missing permission, around writes into a run."""
    try:
        yield
    except OSError as error:
        kind = DiskFull if full_disk(error, folder) else kind
        raise kind(
            f"Cannot write to {folder}: {error.strerror or error}. No checkpoint was harmed. "
            "Make room or allow writing, and launch again."
        ) from None
