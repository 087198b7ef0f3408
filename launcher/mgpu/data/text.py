"""Dictionaries of tokens, and storing ids where ranks can map them."""

import functools
import itertools
import json
import reprlib
from array import array
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from mgpu.data.sources import opened
from mgpu.errors import InputError

END = 0
"""The id that ends a sentence, in both kinds of dictionary."""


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
        def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            ids = dict(pairs)
            for token, i in pairs:
                if type(i) is not int or not 0 <= i < 2**31:
                    raise InputError(
                        f"The dictionary {path} gives {token!r} the id {reprlib.repr(i)}. "
                        "An id is a whole number from 0."
                    )
                if ids[token] != i:
                    raise InputError(f"The dictionary {path} has {token!r} twice. Remove one of its ids.")
            return ids

        try:
            with opened(path) as file:
                ids = json.load(file, object_pairs_hook=unique)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The dictionary {path} is not JSON: {error}.") from None
        if not (isinstance(ids, dict) and ids):
            raise InputError(f"The dictionary {path} should be one JSON object from token to id.")
        return cls(ids)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(self.ids, ensure_ascii=False, indent=0), encoding="utf-8")

    def capped(self, size: int | None) -> Self:
        """Leaves out the ids that a table of `size` rows lacks. Their tokens become unknown."""
        return self if size is None else type(self)({t: i for t, i in self.ids.items() if i < size})

    def extended(self, counts: Counter[str]) -> Self:
        """Adds ids after the last for the tokens that it lacks, commonest first."""
        new = [token for token, _ in counts.most_common() if token not in self.ids]
        return type(self)(self.ids | dict(zip(new, itertools.count(self.size))))

    @property
    def rows(self) -> dict[str, int]:
        """The ids, with the two marks named alike in both kinds of dictionary, and unlike any token."""
        marks = {"end mark": END, "unknown mark": self.unknown}
        return marks | {token: i for token, i in self.ids.items() if i not in marks.values()}

    def encode(self, tokens: list[str]) -> list[int]:
        return [*map(self.ids.get, tokens, itertools.repeat(self.unknown)), END]

    @functools.cached_property
    def _tokens(self) -> dict[int, str]:
        return {i: token for token, i in self.ids.items()}

    def decode(self, ids: Iterable[int]) -> list[str]:
        return [self._tokens.get(i, "<UNK>") for i in itertools.takewhile(lambda i: i != END, ids)]


def inherit_dictionary(
    path: Path, counts: Counter[str], extend: bool, size: int | None, size_key: str
) -> tuple[Dictionary, str]:
    """Fits a base's dictionary to `size`, in place. Also returns the settings that would add all `counts`."""
    inherited = Dictionary.read(path)
    extended = inherited.extended(counts)
    dictionary = (extended if extend else inherited).capped(size)
    dictionary.write(path)
    if size and extended.size > size:
        return dictionary, f"data.extend_vocabulary=true and {size_key}={extended.size} add them"
    return dictionary, "data.extend_vocabulary=true adds them"


def unknown_note(counts: Counter[str], known: Container[str], what: str, fix: str) -> str:
    """Says how much of the training text an inherited vocabulary lacks. Empty if it lacks nothing."""
    unknown = sum(count for token, count in counts.items() if token not in known)
    return f"{unknown:,} of {counts.total():,} {what} in training are unknown ({fix})" if unknown else ""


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
