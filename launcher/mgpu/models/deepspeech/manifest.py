"""DeepSpeech's text files: the alphabet, and the CSVs that list clips."""

import csv
import itertools
import os
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self
from unicodedata import normalize

from mgpu.data.lines import lines
from mgpu.errors import InputError

_COLUMNS = ("wav_filename", "transcript")
_PREAMBLE = 20
"""Lines among which the header is sought."""


@dataclass(frozen=True)
class Alphabet:
    """A character's id is its position. CTC's blank follows the last."""

    characters: str
    DEFAULT: ClassVar["Alphabet"]

    @classmethod
    def read(cls, path: Path) -> Self:
        numbers: dict[str, int] = {}
        for number, line in enumerate(lines(path, None), 1):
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
            if character not in self._ids and character.isspace() and character != "\n":
                character = " "  # A line feed is more likely a stray quote that has swallowed rows.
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


def clips(csvs: Sequence[Path]) -> Iterator[Clip]:
    return itertools.chain.from_iterable(map(_listed, csvs))


def _names(row: list[str]) -> list[str]:
    return ["_".join(name.lower().split()) for name in row]


def _header(path: Path, rows: Iterator[tuple[str, list[str]]]) -> list[str]:
    """Passes over a title, but never over a clip."""
    where = str(path)
    for where, row in itertools.islice(rows, _PREAMBLE):  # noqa: B007
        if all(_names(row).count(column) == 1 for column in _COLUMNS):
            return row
        if set(_COLUMNS) & set(_names(row)) or re.search(r"(?i)\.(wav|flac|mp3|ogg|opus)\b", " ".join(row)):
            break
    raise InputError(f"{where} should start the table with a header: wav_filename,transcript, each once.")


def _listed(path: Path) -> Iterator[Clip]:
    rows = _rows(path)
    names = _names(header := _header(path, rows))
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
    rest = (line.removeprefix("\ufeff") for line in lines(path, None))  # `cat` keeps each file's mark.
    top = list(itertools.islice(rest, _PREAMBLE))
    # The header alone decides, since transcripts may be full of any separator.
    header = next((line for line in top if _COLUMNS[0] in line.lower().replace(" ", "_")), "")
    separator = max(",;\t|", key=header.count)
    reader = csv.reader(itertools.chain(top, rest), delimiter=separator, skipinitialspace=True, strict=True)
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
