"""Parallel text as users have it: two line-aligned files, or one with tabs between its columns."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from mgpu.data.lines import lines, sentences, tab_separated
from mgpu.errors import InputError

Columns = tuple[int, int] | tuple[str, str] | None
"""The source's and the target's: numbers from 1, or names in the first line."""

_HEADERS = [("source", "target"), ("src", "tgt"), ("src", "trg")]
_PREAMBLE = 20
"""Lines among which a header is sought."""


class ParallelText:
    """Sentences and their translations, read from the files at each use."""

    def __init__(self, files: Sequence[Path], columns: Columns = None) -> None:
        self.files, self._columns = files, columns

    def __str__(self) -> str:
        return " and ".join(map(str, self.files))

    @cached_property
    def count(self) -> int:
        """The number of pairs. Counting reads and checks all of the text."""
        if len(self.files) == 2:
            return _count_pairs(self.files)
        return max((number for number, pair in enumerate(self._rows(), 1) if any(pair)), default=0)

    def sentences(self, side: int) -> Iterator[list[str]]:
        """The tokens of each of the `count` sources (0) or targets (1)."""
        if len(self.files) == 2:
            return itertools.islice(sentences(self.files[side]), self.count)
        return (pair[side].split() for pair in itertools.islice(self._rows(), self.count))

    def _rows(self) -> Iterator[tuple[str, str]]:
        path = self.files[0]
        rows = enumerate(tab_separated(lines(path)), 1)
        top = list(itertools.islice(rows, _PREAMBLE))
        # Blank lines and a title, which fills one column, may come before a header.
        start, first = next(((n, row) for n, row in top if sum(map(bool, row)) > 1), (0, []))
        named = self._named(first)
        places = named or [int(column) - 1 for column in self._columns or (1, 2)]
        # A tab inside a sentence would shift the columns after it, so every line is as wide as the first.
        width = max(len(first), *(place + 1 for place in places)) if named or self._columns else 2
        for number, row in itertools.chain(top, rows):
            if named and (number < start or row == first):  # Files joined by `cat` repeat their header.
                continue
            if not any(row):
                yield "", ""
            elif len(row) <= max(places):
                raise InputError(
                    f"{path}, line {number} has no column {max(places) + 1}. Put a tab between each sentence "
                    "and its translation, or give two files as [SOURCE, TARGET]."
                )
            elif any(row[width:]):
                raise InputError(
                    f"{path}, line {number} has {len(row)} columns. Remove any tab inside a sentence, or "
                    "name the source's and the target's columns, as in data.columns=[1,2]."
                )
            else:
                yield row[places[0]], row[places[1]]

    def _named(self, first: list[str]) -> list[int] | None:
        """The places of the two columns, if the first line is a header."""
        header = [name.lower() for name in first]
        names = [column.lower() for column in self._columns or () if isinstance(column, str)]
        for wanted in [tuple(names)] if names else _HEADERS:
            if all(header.count(name) == 1 for name in wanted):
                if self._columns and not names:
                    return [int(column) - 1 for column in self._columns]
                return [header.index(name) for name in wanted]
        if names:
            raise InputError(
                f"{self.files[0]} needs a header that names the columns {' and '.join(names)}, each once."
            )
        return None


def _count_pairs(files: Sequence[Path]) -> int:
    """One file may have more blank lines at its end, if the text of both ends on the same line."""
    counts, ends = zip(*map(_extent, files), strict=True)
    if counts[0] != counts[1] and ends[0] != ends[1]:
        pairs = enumerate(zip(*map(lines, files), strict=False), 1)
        odd = next((number for number, (one, other) in pairs if one.isspace() != other.isspace()), None)
        raise InputError(
            f"{files[0]} has {counts[0]:,} lines but {files[1]} has {counts[1]:,}. "
            + (f"Line {odd} is blank in only one of them. " if odd else "")
            + "Give two files with one sentence and its translation on each line."
        )
    return min(counts)


def _extent(path: Path) -> tuple[int, int]:
    """The number of the last line, and of the last that is not blank."""
    number = end = 0
    for number, line in enumerate(lines(path), 1):
        if not line.isspace():
            end = number
    return number, end
