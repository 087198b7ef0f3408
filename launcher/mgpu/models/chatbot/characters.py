"""The characters of a corpus, and its text as their ids."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from mgpu.data.lines import passages
from mgpu.data.sources import Skipped, files_in

_FILE = "characters.json"


def files(source: Path, skipped: Skipped | None = None) -> list[Path]:
    return files_in(source, (".txt", ".bz2", ".txt.gz", ".txt.xz"), skipped)


def text(source: Path, skipped: Skipped | None = None) -> Iterator[str]:
    """All files as one stream, so that short ones are not lost. Each ends its last line."""
    for path in files(source, skipped):
        passage = "\n"
        for passage in passages(path):
            yield passage
        if not passage.endswith("\n"):
            yield "\n"


def _codes(passage: str) -> np.ndarray:
    return np.frombuffer(passage.encode("utf-32-le"), np.uint32)


class Characters:
    """The known characters, each with its position as its id."""

    def __init__(self, known: str) -> None:
        self.known = known
        self._ids = np.full(0x110000, -1, np.int32)
        self._ids[_codes(known)] = np.arange(len(known))

    @classmethod
    def build(cls, passages: Iterable[str]) -> Self:
        """Numbers the passages' characters, commonest first."""
        counts: Counter[int] = Counter()
        for passage in passages:
            found = np.bincount(_codes(passage))
            counts.update({int(code): int(found[code]) for code in np.flatnonzero(found)})
        return cls("".join(chr(code) for code in sorted(counts, key=lambda code: (-counts[code], code))))

    def extended(self, other: "Characters") -> Self:
        return type(self)("".join(dict.fromkeys(self.known + other.known)))

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls("".join(json.loads((folder / _FILE).read_bytes())))

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(list(self.known)))

    def encode(self, passage: str) -> np.ndarray:
        """Leaves out the characters that are not known."""
        ids = self._ids[_codes(passage)]
        return ids[ids >= 0]
