"""Tokenised text: reading it, its dictionaries, and storing its ids where ranks can map them."""

import bz2
import functools
import gzip
import io
import itertools
import json
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from mgpu.errors import InputError

END = 0
"""The id that ends a sentence, in both kinds of dictionary."""

_STDIN = Path("/dev/stdin")
_PACKERS: dict[str, Any] = {".gz": gzip, ".bz2": bz2}


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    packer = _PACKERS.get(path.suffix.lower())
    with (packer or io).open(0 if path == _STDIN else path, "rb") as file:
        try:
            yield file
        except (EOFError, OSError, zlib.error) as error:
            if not packer:
                raise
            raise InputError(
                f"{path} is not a whole {packer.__name__} file: {error}. Copy it again."
            ) from None


def count_lines(path: Path) -> int:
    with _open(path) as file:
        return sum(1 for _ in file)


def sentences(path: Path) -> Iterator[list[str]]:
    """The tokens of each line. Only a line feed ends a line, so parallel files stay aligned."""
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            try:
                yield line.decode("utf-8-sig" if number == 1 else "utf-8").split()
            except UnicodeDecodeError:
                raise InputError(f"{path}, line {number} is not UTF-8. Save the file as UTF-8.") from None


def given_sentences(paths: Sequence[Path]) -> Iterator[list[str]]:
    """Those of the files, or of standard input if there are none."""
    return itertools.chain.from_iterable(map(sentences, paths or [_STDIN]))


def passages(path: Path) -> Iterator[str]:
    """The text in pieces of bounded size, with every kind of line ending as a line feed."""
    with _open(path) as file, io.TextIOWrapper(file, "utf-8-sig") as text:
        try:
            yield from iter(lambda: text.read(1 << 20), "")
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8. Save the file as UTF-8.") from None


@dataclass(frozen=True)
class Dictionary:
    """Nematus's map from token to id. It is new-style exactly when `<UNK>` is 2."""

    ids: dict[str, int]

    @property
    def unknown(self) -> int:
        return 2 if self.ids.get("<UNK>") == 2 else 1

    @property
    def size(self) -> int:
        return max(self.unknown, *self.ids.values()) + 1

    @classmethod
    def build(cls, lines: Iterable[list[str]]) -> Self:
        """A new-style dictionary of the lines' tokens, commonest first."""
        counts = Counter(itertools.chain.from_iterable(lines))
        tokens = dict.fromkeys(["<EOS>", "<GO>", "<UNK>", *(token for token, _ in counts.most_common())])
        return cls(dict(zip(tokens, itertools.count())))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with _open(path) as file:
                ids = json.load(file)
        except ValueError as error:
            raise InputError(f"The dictionary {path} is not JSON: {error}.") from None
        if not (
            isinstance(ids, dict) and ids and all(type(i) is int and 0 <= i < 2**31 for i in ids.values())
        ):
            raise InputError(f"The dictionary {path} should be one JSON object from token to id.")
        return cls(ids)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(self.ids, ensure_ascii=False, indent=0), encoding="utf-8")

    def capped(self, size: int | None) -> Self:
        """Without the ids that a table of `size` rows lacks. Their tokens become unknown."""
        return self if size is None else type(self)({t: i for t, i in self.ids.items() if i < size})

    def encode(self, tokens: list[str]) -> list[int]:
        return [*map(self.ids.get, tokens, itertools.repeat(self.unknown)), END]

    @functools.cached_property
    def _tokens(self) -> dict[int, str]:
        return {i: token for token, i in self.ids.items()}

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self._tokens.get(i, "<UNK>") for i in itertools.takewhile(lambda i: i != END, ids)]


def write_ids(path: Path, rows: Iterable[list[int] | np.ndarray]) -> np.ndarray:
    """Streams the rows into one flat int32 file. Returns their lengths."""
    lengths = array("i")
    with path.open("wb") as file:
        for row in rows:
            file.write(np.asarray(row, np.int32).data)
            lengths.append(len(row))
    return np.asarray(lengths)


def padded_rows(
    flat: np.ndarray, starts: np.ndarray, lengths: np.ndarray, shape: tuple[int, int], padding: int
) -> np.ndarray:
    """Stretches of `flat` side by side, in an array of [time, rows] = `shape`."""
    time, row = np.nonzero(np.arange(shape[0])[:, None] < lengths)
    result = np.full(shape + flat.shape[1:], padding, flat.dtype)
    result[time, row] = flat[starts[row] + time]
    return result


def map_ids(path: Path) -> np.ndarray:
    """The file of `write_ids`, in pages that all ranks of a host share."""
    return np.asarray(np.memmap(path, np.int32, "r"))
