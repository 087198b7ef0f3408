"""Parallel text as two flat arrays of ids."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from mgpu.data.text import map_ids, padded_rows
from mgpu.errors import InputError
from mgpu.model import PADDING, Examples, Fields
from mgpu.models.nematus.parallel import ParallelText
from mgpu.models.nematus.words import Words

SIDES = ("source", "target")
_CHUNK = 1 << 14
"""Pairs that are in memory at once."""


def _stored_lengths(folder: Path, split: str, side: str, text: ParallelText) -> Iterator[array]:
    """Writes a side's ids a chunk at a time, and gives each chunk's lengths."""
    rows = map(Words(folder, side).encode, text.sentences(SIDES.index(side)))
    with (folder / f"{split}.{side}.ids").open("wb") as file:
        for _ in range(0, text.count, _CHUNK):
            ids, lengths = array("i"), array("i")
            for row in itertools.islice(rows, _CHUNK):
                ids.fromlist(row)
                lengths.append(len(row))
            file.write(ids)
            yield lengths


def _head(file: IO[bytes], kind: str, rows: int) -> None:
    """An .npy header has the same size for any number of rows, so it can be written again at the end."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": (rows, 2)})


def store(folder: Path, split: str, text: ParallelText, maxlen: int) -> str:
    """Stores a split. Returns a line that says how much of it is used."""
    count, kept, start = text.count, 0, np.zeros(2, np.int64)
    sides = (_stored_lengths(folder, split, side, text) for side in SIDES)
    with (
        (folder / f"{split}.starts.npy").open("wb") as starts,
        (folder / f"{split}.lengths.npy").open("wb") as lengths,
    ):
        tables = {starts: "<i8", lengths: "<i4"}
        for file, kind in tables.items():
            _head(file, kind, 0)
        for chunk in map(np.column_stack, zip(*sides, strict=True)):
            used, ends = ((chunk > 1) & (chunk <= maxlen + 1)).all(axis=1), start + chunk.cumsum(axis=0)
            starts.write((ends - chunk)[used].tobytes())
            lengths.write(chunk[used].tobytes())
            kept, start = kept + int(used.sum()), ends[-1]
        for file, kind in tables.items():
            _head(file, kind, kept)
    if not kept:
        raise InputError(
            f"No pair in {text} has 1 to {maxlen} tokens on both sides. "
            "Check the files, or raise data.maxlen."
        )
    fate = "skipped" if split == "train" else "left out of the loss"
    skipped = f" ({count - kept:,} {fate}: empty, or over {maxlen} tokens)" if kept < count else ""
    return f"{kept:,} pairs{skipped}"


class Pairs(Examples):
    """Sentence pairs as [time, rows] fields. `previous` is `target` one step late, after a zero vector."""

    def __init__(self, folder: Path, split: str, sort_window: int) -> None:
        self.sort_window = sort_window
        self.lengths = np.load(folder / f"{split}.lengths.npy", mmap_mode="r")
        self._starts = np.load(folder / f"{split}.starts.npy", mmap_mode="r")
        self._ids = [map_ids(folder / f"{split}.{side}.ids") for side in SIDES]

    def collate(self, indices: np.ndarray, rows: int, lengths: Sequence[int]) -> Fields:
        sides = zip(self._ids, self._starts[indices].T, self.lengths[indices].T, lengths, strict=True)
        return fields(*(padded_rows(ids, starts, real, (n, rows), PADDING) for ids, starts, real, n in sides))


def fields(source: np.ndarray, target: np.ndarray) -> Fields:
    previous = np.concatenate([np.full_like(target[:1], PADDING), target[:-1]])
    return {"source": source, "source_mask": source != PADDING, "previous": previous, "target": target}
