"""UTF-8 files as lines, tokens or passages, in bounded memory. Any white space separates tokens."""

import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from mgpu.data.sources import STDIN, opened
from mgpu.errors import InputError

LONGEST = 1_000_000
"""The most characters in a line, or in a word where lines have no limit."""

_UNDECODED = re.compile("[\udc80-\udcff]")
_SAMPLE = 100
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


@contextmanager
def _text(path: Path, newline: str | None) -> Iterator[TextIO]:
    """Bad bytes pass, since a decoding error would not tell their line."""
    with opened(path) as file, io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline) as text:
        yield text


def _check(path: Path, number: int, text: str) -> None:
    """`text` starts on the line `number`."""
    if bad := _UNDECODED.search(text):
        number += text.count("\n", 0, bad.start())
        raise InputError(f"{path}, line {number} is not UTF-8. Save the file as UTF-8.")
    if number == 1 and "\n" not in text and "\r" in text.rstrip():
        raise InputError(f"{path} ends its lines with carriage returns alone. Save it with line feeds.")


def lines(path: Path, newline: str | None = "\n") -> Iterator[str]:
    """By default only a line feed ends a line, as for `wc -l`. With None, so does a carriage return."""
    with _text(path, newline) as text:
        for number, line in enumerate(iter(functools.partial(text.readline, LONGEST + 1), ""), 1):
            if number == 1 or not line.isascii():
                _check(path, number, line)
            if len(line) > LONGEST and line[-1] != "\n":
                raise InputError(f"{path}, line {number} has over {LONGEST:,} characters. Split it.")
            yield line


def passages(path: Path, newline: str | None = None) -> Iterator[str]:
    """The text in pieces of bounded size. By default every kind of line ending becomes a line feed."""
    number = 1
    with _text(path, newline) as text:
        while passage := text.read(LONGEST):
            _check(path, number, passage)
            number += passage.count("\n")
            yield passage


def sentences(path: Path) -> Iterator[list[str]]:
    """The tokens of each line."""
    return map(str.split, lines(path))


def _fields(line: str) -> list[str]:
    return [field.strip() for field in line.removeprefix("\ufeff").split("\t")]


def tab_separated(text: Iterator[str]) -> Iterator[list[str]]:
    """The fields of each line of a corpus, where quotes are text and need not pair up.

    Quotes around a field are removed only where they plainly escape it: it has doubled ones inside, or all
    words in the first lines are in quotes.
    """
    top = list(itertools.islice(text, _SAMPLE))
    worded = [field for line in top for field in _fields(line) if any(map(str.isalpha, field))]
    always = all(map(_QUOTED.fullmatch, worded))

    def unescaped(field: str) -> str:
        if (always or '""' in field[1:-1]) and _QUOTED.fullmatch(field):
            return field[1:-1].replace('""', '"').strip()
        return field

    return ([unescaped(field) for field in _fields(line)] for line in itertools.chain(top, text))


def given_sentences(paths: Sequence[Path]) -> Iterator[list[str]]:
    """The sentences of the files, or of standard input if there are none."""
    return itertools.chain.from_iterable(map(sentences, paths or [STDIN]))


def prose(path: Path) -> Iterator[tuple[list[str], bool]]:
    """The tokens of the lines that have any, and whether they end their line: a long one comes in parts."""
    rest, number = "", 1
    for passage in itertools.chain(passages(path, "\n"), ["\n"]):
        *whole, rest = (rest + passage).split("\n")
        yield from ((tokens, True) for tokens in map(str.split, whole) if tokens)
        number += len(whole)
        *tokens, last = rest.split() or [""]
        if len(last) > LONGEST:
            raise InputError(f"{path}, line {number} has a word of over {LONGEST:,} characters.")
        rest = f"{last} " if rest[-1:].isspace() else last  # The next passage may continue this word.
        yield tokens, False
