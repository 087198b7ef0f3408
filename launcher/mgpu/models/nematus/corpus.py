"""Parallel text as two flat arrays of ids."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mgpu.data.text import count_lines, map_ids, padded_rows, sentences, write_ids
from mgpu.errors import InputError
from mgpu.model import PADDING, Examples, Fields
from mgpu.models.nematus.words import Words

SIDES = ("source", "target")


def check_aligned(files: Sequence[Path]) -> None:
    source, target = map(count_lines, files)
    if source != target:
        raise InputError(
            f"{files[0]} has {source:,} lines but {files[1]} has {target:,}. "
            "Give two files with one sentence and its translation on each line."
        )


def store(folder: Path, split: str, files: Sequence[Path], maxlen: int) -> str:
    """Stores a split. Returns a line that says how much of it is used."""
    check_aligned(files)
    lengths = np.column_stack(
        [
            write_ids(folder / f"{split}.{side}.ids", map(Words.read(folder, side).encode, sentences(path)))
            for side, path in zip(SIDES, files, strict=True)
        ]
    )
    used = ((lengths > 1) & (lengths <= maxlen + 1)).all(axis=1)
    if not used.any():
        raise InputError(
            f"No pair in {files[0]} and {files[1]} has 1 to {maxlen} tokens on both sides. "
            "Check the files, or raise data.maxlen."
        )
    np.save(folder / f"{split}.starts.npy", (lengths.cumsum(axis=0, dtype=np.int64) - lengths)[used])
    np.save(folder / f"{split}.lengths.npy", lengths[used])
    skipped = f" ({(~used).sum():,} skipped: empty, or over {maxlen} tokens)" if not used.all() else ""
    return f"{used.sum():,} pairs{skipped}"


class Pairs(Examples):
    """Fields are [time, rows]. `previous` is `target` one step late, and starts with a zero vector."""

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
