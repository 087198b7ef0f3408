"""The files that list clips: DeepSpeech's CSVs, Common Voice's TSVs and LibriSpeech's folders."""

import csv
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from mgpu.data import audio
from mgpu.data.lines import lines, tab_separated
from mgpu.data.sources import files_in
from mgpu.errors import InputError

_COMMON_VOICE = ("path", "sentence")
_COLUMNS = (("wav_filename", "transcript"), _COMMON_VOICE, ("filename", "text"))
"""The columns of the audio and the text: in DeepSpeech, in Common Voice, and in its first release."""
_CHAPTER = ".trans.txt"
_PREAMBLE = 20
"""Lines among which the header is sought."""


@dataclass(frozen=True, slots=True)
class Clip:
    """An audio file with its transcript."""

    audio: Path
    transcript: str
    where: str
    """The file and line that list it, for messages."""


def listings(sources: Sequence[Path]) -> Iterator[Path]:
    """The text files that list the clips. A folder stands for the LibriSpeech chapters in it."""
    for source in sources:
        try:
            yield from files_in(source, [_CHAPTER])
        except InputError:
            raise InputError(
                f"{source} holds no LibriSpeech transcripts (*{_CHAPTER}). "
                "For another corpus name its table, such as train.tsv or train.csv."
            ) from None


def clips(sources: Sequence[Path]) -> Iterator[Clip]:
    for path in listings(sources):
        yield from _chapter(path) if path.name.lower().endswith(_CHAPTER) else _table(path)


def _chapter(path: Path) -> Iterator[Clip]:
    """Each line has a clip's name without its suffix, and then its words."""
    for number, line in enumerate(lines(path, None), 1):
        if fields := line.split():
            names = [fields[0] + suffix for suffix in (".flac", *audio.SUFFIXES)]
            transcript = normalize("NFC", " ".join(fields[1:]))
            yield Clip(_locate(path.parent, names), transcript, f"{path}, line {number}")


def _names(row: list[str]) -> list[str]:
    return ["_".join(name.lower().split()) for name in row]


def _columns(row: list[str]) -> tuple[str, str] | None:
    """The two that matter, if this row is a header."""
    names = _names(row)
    return next((pair for pair in _COLUMNS if all(names.count(column) == 1 for column in pair)), None)


def _header(path: Path, rows: Iterator[tuple[str, list[str]]]) -> tuple[list[str], tuple[str, str]]:
    """Passes over a title, but never over a clip."""
    where = str(path)
    for where, row in itertools.islice(rows, _PREAMBLE):  # noqa: B007
        if columns := _columns(row):
            return row, columns
        partial = set(_names(row)) & {*_COLUMNS[0], *_COMMON_VOICE}
        if partial or re.search(r"(?i)\.(wav|flac|mp3|ogg|opus)\b", " ".join(row)):
            break
    raise InputError(
        f"{where} should start the table with a header: wav_filename and transcript, "
        "or Common Voice's path and sentence, each once."
    )


def _table(path: Path) -> Iterator[Clip]:
    rows = _rows(path)
    header, columns = _header(path, rows)
    names = _names(header)
    file, transcript = map(names.index, columns)
    width = max(i for i, name in enumerate(names, 1) if name)
    needed = max(file, transcript) + 1
    if columns == _COMMON_VOICE:  # Without the column after it, a sentence may have been broken in two.
        needed = min(needed + 1, width)
    for where, row in rows:
        if row == header:  # As in CSVs joined by `cat`.
            continue
        if len(row) < needed or any(row[width:]):
            raise InputError(
                f"{where} has {len(row)} fields but the header has {width}. "
                "Give every column, and in a CSV put quotes around a field that holds the separator."
            )
        if not (name := row[file]):
            raise InputError(f"{where} has no {columns[0]}.")
        # Some releases of Common Voice leave out the suffix.
        places = [f"clips/{name}", f"clips/{name}.mp3", name] if columns == _COMMON_VOICE else [name]
        yield Clip(_locate(path.parent, places), normalize("NFC", row[transcript]), where)


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the place where it starts."""
    rest = (line.removeprefix("\ufeff") for line in lines(path, None))  # `cat` keeps each file's mark.
    top = list(itertools.islice(rest, _PREAMBLE))
    # The header alone decides, since transcripts may be full of any separator.
    headers = (line for line in top if _columns(re.split(r"[,;\t|]", line.replace('"', ""))))
    header, text = next(headers, ""), itertools.chain(top, rest)
    separator = max(",;\t|", key=header.count)
    # Common Voice's sentences have quotes that are never closed, which would swallow the rows after them.
    unquoted = separator == "\t" and _columns(header.replace('"', "").split("\t")) == _COMMON_VOICE
    numbered = enumerate(tab_separated(text), 1) if unquoted else _csv_rows(path, text, separator)
    return ((f"{path}, line {number}", fields) for number, fields in numbered if any(fields))


def _csv_rows(path: Path, text: Iterator[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    reader, number = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            yield number, [field.strip() for field in row]
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number} is not CSV: {error}. Check its quotes.") from None


def _locate(folder: Path, names: list[str]) -> Path:
    """The first that exists. macOS and Windows write accents and slashes differently from Linux."""
    for name in names:
        forms = (normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
        for spelling in dict.fromkeys([name, *forms]):
            if os.path.exists(folder / spelling):
                return folder / spelling
    return folder / names[0]
