"""Safetensors files that are read, written and checked in ranges, which that library cannot do."""

import json
import math
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from mgpu.errors import InputError

Shapes = dict[str, tuple[int, ...]]
Range = tuple[str, int, np.ndarray]
"""Elements of a flattened tensor: its name, the index of the first, and the values."""
Sum = tuple[NonNegativeInt, NonNegativeInt, int]
"""Bytes of a file: their offset, their count and their CRC-32."""

_LONGEST_HEADER = 1 << 24
_CHUNK = 1 << 20


class Damaged(InputError):
    """A file of a checkpoint is not as it was written."""

    def __init__(self, path: Path, flaw: str) -> None:
        super().__init__(f"{path} {flaw}.")


class _Entry(BaseModel):
    dtype: Literal["F32"]
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


def _layout(shapes: Shapes) -> tuple[bytes, dict[str, int], int]:
    """A new file's header, the offset of each tensor, and its size."""
    entries, starts, end = {}, {}, 0
    for name, shape in shapes.items():
        starts[name], end = end, end + 4 * math.prod(shape)
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}, len(header) + end


def create(path: Path, shapes: Shapes) -> None:
    header, _, size = _layout(shapes)
    with path.open("xb") as file:
        file.write(header)
        file.truncate(size)
        os.fsync(file.fileno())


def fill(path: Path, shapes: Shapes, ranges: Iterable[Range]) -> list[Sum]:
    """Writes into a created file, as other hosts may at the same time. Sums what was meant to be written."""
    header, offsets, _ = _layout(shapes)
    sums = [(0, len(header), zlib.crc32(header))]
    # Without O_DSYNC, Linux's NFS client sends whole pages, and so overwrites a neighbour's bytes.
    with open(os.open(path, os.O_WRONLY | os.O_DSYNC), "wb") as file:
        for name, start, values in ranges:
            sums.append((file.seek(offsets[name] + 4 * start), values.nbytes, zlib.crc32(values.data)))
            file.write(values.data)
    return sums


class TensorFile:
    """A safetensors file of float32 tensors, open for reading."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise Damaged(path, "is missing")
        self._path, self._size = path, (size := path.stat().st_size)
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            try:
                header = dict(json.loads(file.read(length if length <= min(size, _LONGEST_HEADER) else 0)))
                header.pop("__metadata__", None)
                entries = TypeAdapter(dict[str, _Entry]).validate_python(header)
            except (ValueError, TypeError, RecursionError):
                raise Damaged(path, "has no header of float32 tensors") from None
        self.shapes: Shapes = {name: entry.shape for name, entry in entries.items()}
        self._offsets = {name: 8 + length + entry.data_offsets[0] for name, entry in entries.items()}
        if any(self._offsets[name] + 4 * math.prod(shape) > size for name, shape in self.shapes.items()):
            raise Damaged(path, "is cut short")

    def verify(self, sums: Iterable[Sum]) -> None:
        with self._path.open("rb") as file:
            for offset, count, expected in sums:
                if offset + count > self._size:
                    raise Damaged(self._path, "is shorter than its checksums say")
                found, end = 0, file.seek(offset) + count
                while chunk := file.read(min(end - file.tell(), _CHUNK)):
                    found = zlib.crc32(chunk, found)
                if found != expected:
                    raise Damaged(self._path, "does not match its checksum")

    def require(self, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            if self.shapes.get(name) != shape:
                found = f"has the shape {self.shapes[name]}" if name in self.shapes else "is missing"
                raise InputError(
                    f"{name} {found} in {self._path.parent}; this model needs {shape}. "
                    "Use the same model keys."
                )

    def mapped(self, name: str) -> np.ndarray:
        """A tensor whose elements are read only when they are used."""
        return np.memmap(self._path, np.float32, "r", self._offsets[name], self.shapes[name])

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offsets[name] + 4 * start)
            if file.readinto(into.data) != into.nbytes:
                raise Damaged(self._path, "is cut short")
