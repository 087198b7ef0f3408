"""DeepSpeech's text files: the alphabet, and the CSVs that list clips."""

import csv
import gzip
import io
import os
import string
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self
from unicodedata import normalize

from mgpu.errors import InputError

_COLUMNS = ("wav_filename", "transcript")


def _lines(path: Path) -> list[str]:
    """Whatever ends a line in the file is a line feed here."""
    data = path.read_bytes()
    try:
        text = (gzip.decompress(data) if path.suffix == ".gz" else data).decode("utf-8-sig")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}. Copy it again.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {number} is not UTF-8. Save the file as UTF-8.") from None
    return list(io.StringIO(text, newline=None))


@dataclass(frozen=True)
class Alphabet:
    """A character's id is its position. CTC's blank follows the last."""

    characters: str
    DEFAULT: ClassVar["Alphabet"]

    @classmethod
    def read(cls, path: Path) -> Self:
        numbers: dict[str, int] = {}
        for number, line in enumerate(_lines(path), 1):
            label = line[0] + line[1:].rstrip(" \t\n")  # The first is never stripped: the space is a label.
            if label[0] in "\n#" or (label == " " and label in numbers):
                continue
            label = "#" if label == "\\#" else min(normalize("NFC", label), label, key=len)
            if len(label) > 1:
                raise InputError(f"{path}, line {number} is {label[:40]!r}. Put one character on each line.")
            if numbers.setdefault(label, number) != number:
                raise InputError(f"{path}, line {number} repeats {label!r} of line {numbers[label]}.")
        if not numbers:
            raise InputError(f"The alphabet {path} is empty. Put one character on each line.")
        return cls("".join(numbers))

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {character: i for i, character in enumerate(self.characters)}

    def encode(self, text: str, where: str = "The text") -> list[int]:
        ids = []
        for character in normalize("NFC", text):
            # Some alphabets list letters and accents apart.
            parts = character if character in self._ids else normalize("NFD", character)
            try:
                ids += [self._ids[part] for part in parts]
            except KeyError:
                raise InputError(
                    f"{where} has {character!r} (U+{ord(character):04X}), which is not in the alphabet. "
                    "Change the transcript, or add the character to the alphabet."
                ) from None
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return normalize("NFC", "".join(self.characters[i] for i in ids))


Alphabet.DEFAULT = Alphabet(f" {string.ascii_lowercase}'")


@dataclass(frozen=True, slots=True)
class Clip:
    audio: Path
    transcript: str
    where: str
    """The file and line that list it, for messages."""


def clips(csvs: Sequence[Path]) -> list[Clip]:
    return [clip for path in csvs for clip in _listed(path)]


def _listed(path: Path) -> Iterator[Clip]:
    rows = _rows(path)
    where, header = next(rows, (str(path), []))
    names = [name.lower() for name in header]
    if any(names.count(column) != 1 for column in _COLUMNS):
        raise InputError(f"{where} should start the table with a header: wav_filename,transcript, each once.")
    audio, transcript = map(names.index, _COLUMNS)
    width = max(i for i, name in enumerate(names, 1) if name)
    for where, row in rows:
        if row == header:  # As in CSVs joined by `cat`.
            continue
        if len(row) <= max(audio, transcript) or any(row[width:]):
            raise InputError(
                f"{where} has {len(row)} fields but the header has {width}. "
                "Give every column, and put quotes around a field that holds the separator."
            )
        if not row[audio]:
            raise InputError(f"{where} has no wav_filename.")
        yield Clip(_locate(path.parent, row[audio]), normalize("NFC", row[transcript]), where)


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the place where it starts."""
    lines = _lines(path)
    # The header alone decides, since transcripts may be full of any separator.
    header = next((line for line in lines if _COLUMNS[0] in line.lower()), "")
    reader = csv.reader(lines, delimiter=max(",;\t|", key=header.count), skipinitialspace=True, strict=True)
    number = 1
    try:
        for row in reader:
            if any(fields := [field.strip() for field in row]):
                yield f"{path}, line {number}", fields
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number} is not CSV: {error}. Check its quotes.") from None


def _locate(folder: Path, name: str) -> Path:
    """macOS and Windows spell one file's name differently from Linux: in accents, and in slashes."""
    spellings = dict.fromkeys([name, *(normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))])
    return next(filter(os.path.exists, (folder / spelling for spelling in spellings)), folder / name)
