"""DeepSpeech's alphabet: its file, and spelling a transcript in it."""

import re
import string
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self
from unicodedata import category, normalize

from mgpu.data.lines import lines
from mgpu.errors import InputError
from mgpu.models.deepspeech.manifest import Clip

_APOSTROPHE = re.compile(r"(?<=\w)['\u2018\u2019\u02bc\u00b4`](?=\w)")
_SPOKEN = "#%&*/@\\§‰"
"""Punctuation to Unicode, but a speaker reads these out, so a transcript without them would be wrong."""
_TURKISH = {"I": "\N{LATIN SMALL LETTER DOTLESS I}", "İ": "i"}

_DETAILED = 30
"""Missing characters that get a line of their own. The rest share one."""


def is_punctuation(character: str) -> bool:
    return character in "\u02bc\u00b4`" or (category(character).startswith("P") and character not in _SPOKEN)


@dataclass(frozen=True)
class Alphabet:
    """The characters, numbered by position, with CTC's blank last. Only what it lacks is ever folded."""

    characters: str
    fold_case: bool = False
    fold_punctuation: bool = False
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

    def spelling(self, character: str) -> str | None:
        """The characters of the alphabet that stand for this one, if there are any."""
        if character in self._ids:
            return character
        forms = [character]
        if character.isspace() and character != "\n":
            forms.append(" ")  # A line feed is more likely a stray quote that has swallowed rows.
        if self.fold_case:
            if character in _TURKISH and _TURKISH["I"] in self._ids:
                forms.append(_TURKISH[character])
            forms += [character.lower(), character.upper()]
        for form in forms:
            for parts in (form, normalize("NFD", form)):  # Some alphabets list letters and accents apart.
                if all(part in self._ids for part in parts):
                    return parts
        if self.fold_punctuation and is_punctuation(character):
            return " " if " " in self._ids else ""
        return None

    def encode(self, text: str, where: str = "The text") -> list[int]:
        text = normalize("NFC", text)
        if self.fold_punctuation:
            text = _APOSTROPHE.sub(self._apostrophe, text)
        parts = []
        for character in text:
            if (part := self.spelling(character)) is None:
                raise InputError(
                    f"{where} has {character!r} (U+{ord(character):04X}), which is not in the alphabet. "
                    "Change the transcript, or add the character to the alphabet."
                )
            parts.append(part)
        spelt = "".join(parts)
        if self.fold_punctuation:
            spelt = re.sub(" +", " ", spelt).strip(" ")
        return [self._ids[character] for character in spelt]

    def _apostrophe(self, match: re.Match[str]) -> str:
        """One inside a word does not split it."""
        return next((mark for mark in (match[0], "'", "\u2019") if mark in self._ids), "")

    def decode(self, ids: Iterable[int]) -> str:
        return normalize("NFC", "".join(self.characters[i] for i in ids))


Alphabet.DEFAULT = Alphabet(f" {string.ascii_lowercase}'")


class CharacterCounts:
    """Counts the transcripts' characters, and finds those that an alphabet lacks."""

    def __init__(self, clips: Iterable[Clip]) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        for clip in clips:
            self._counts.update(clip.transcript)
            if len(self._counts) > len(self._first):
                self._first = dict.fromkeys(clip.transcript, clip.where) | self._first

    def _missing(self, alphabet: Alphabet) -> list[str]:
        """The characters that the alphabet cannot spell, commonest first."""
        return [char for char, _ in self._counts.most_common() if alphabet.spelling(char) is None]

    def extended(self, alphabet: Alphabet) -> Alphabet:
        for character in self._missing(alphabet):
            if character != "\n" and alphabet.spelling(character) is None:
                lower = character.lower()
                if character.isspace():
                    character = " "
                elif alphabet.fold_case and len(lower) == 1:
                    character = lower
                alphabet = replace(alphabet, characters=alphabet.characters + character)
        return alphabet

    def require(self, alphabet: Alphabet) -> None:
        if not (missing := self._missing(alphabet)):
            return
        lines = [f"The alphabet lacks {len(missing):,} of the transcripts' characters:"]
        for char in missing[:_DETAILED]:
            lines.append(
                f"  {char!r} (U+{ord(char):04X}): {self._counts[char]:,} in all, first in {self._first[char]}"
            )
        if rest := missing[_DETAILED:]:
            lines.append(f"  and {' '.join(map(repr, rest))}")
        if any(replace(alphabet, fold_case=True).spelling(char) for char in missing):
            lines.append("data.fold_case=true gives a letter the case that the alphabet has.")
        if any(map(is_punctuation, missing)):
            lines.append(
                "data.fold_punctuation=true (to evaluate, --fold-punctuation true) leaves out punctuation."
            )
        lines.append(
            "Change the transcripts, or add characters: to the file in data.alphabet_config_path, "
            "or all of data.train's with data.extend_vocabulary=true."
        )
        raise InputError("\n".join(lines))

    def folded(self, alphabet: Alphabet) -> str:
        """A remark to append to a sentence. Empty if nothing is folded."""
        changed = self._missing(Alphabet(alphabet.characters))
        marks = [char for char in changed if is_punctuation(char)]
        remarks = []
        if letters := sum(self._counts[char] for char in changed if char not in marks):
            remarks.append(f"the case of {letters:,} letters")
        if marks:
            remarks.append(f"the punctuation {' '.join(marks)}")
        return f" (folded {' and '.join(remarks)})" if remarks else ""
