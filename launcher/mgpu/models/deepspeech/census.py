"""The characters of a corpus's transcripts, set against an alphabet before any audio is decoded."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from mgpu.errors import InputError
from mgpu.models.deepspeech.alphabet import Alphabet, is_punctuation
from mgpu.models.deepspeech.manifest import Clip

_DETAILED = 30
"""Missing characters that get a line of their own. The rest share one."""


class Census:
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
