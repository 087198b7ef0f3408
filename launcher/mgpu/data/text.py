"""Tokenised text: reading it, its dictionaries, and storing its ids where ranks can map them."""

import gzip
import itertools
import json
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from mgpu.errors import InputError

END = 0
"""The id that ends a sentence, in both kinds of dictionary."""


@contextmanager
def _open(path: Path) -> Iterator[BinaryIO | gzip.GzipFile]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}. Copy it again.") from None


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
    def build(cls, *paths: Path) -> Self:
        """A new-style dictionary of the files' tokens, commonest first."""
        counts = Counter(token for path in paths for line in sentences(path) for token in line)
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

    def decode(self, ids: Iterable[int]) -> str:
        tokens = {i: token for token, i in self.ids.items()}
        return " ".join(tokens.get(i, "<UNK>") for i in itertools.takewhile(lambda i: i != END, ids))


def write_ids(path: Path, rows: Iterable[list[int]]) -> np.ndarray:
    """Streams the rows into one flat int32 file. Returns their lengths."""
    lengths = array("i")
    with path.open("wb") as file:
        for row in rows:
            file.write(array("i", row))
            lengths.append(len(row))
    return np.asarray(lengths)


def map_ids(path: Path) -> np.ndarray:
    """The file of `write_ids`, in pages that all ranks of a host share."""
    return np.asarray(np.memmap(path, np.int32, "r"))
