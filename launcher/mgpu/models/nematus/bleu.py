"""BLEU by sacrebleu, with a tokeniser that suits the reference translations."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import regex

from mgpu.models.nematus.parallel import ParallelText
from mgpu.models.nematus.words import unmarked

if TYPE_CHECKING:
    from sacrebleu import BLEU

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
"""The scripts that are written without spaces between words."""
_UNSPACED_SHARE = 0.2
"""Their least share of all letters, low since a Latin name has as many letters as several Chinese words."""
_CHINESE_SHARE = 0.9
"""Han characters among those of the unspaced scripts. Japanese has far fewer."""
_ORDER = 4


def references(text: ParallelText) -> list[str]:
    return [unmarked(tokens) for tokens in text.sentences(1)]


def suitable_tokenizer(lines: Sequence[str]) -> str:
    """`zh` for Chinese, `char` for other text without spaces, `none` for tokenised text, else `13a`."""
    text = "\n".join(lines)
    letters, unspaced, han = (len(regex.findall(kind, text)) for kind in (r"\p{L}", _UNSPACED, r"\p{Han}"))
    if unspaced > _UNSPACED_SHARE * letters:
        return "zh" if han > _CHINESE_SHARE * unspaced else "char"
    apart, attached = (len(re.findall(rf"{before}[.,!?](?!\S)", text)) for before in (" ", r"\w"))
    return "none" if apart > attached else "13a"


def metric(lines: Sequence[str], tokenizer: str) -> "BLEU":
    """BLEU against these references."""
    from sacrebleu import BLEU

    chosen = suitable_tokenizer(lines) if tokenizer == "auto" else tokenizer
    split = BLEU(tokenize=chosen).tokenizer
    # Where no line has four tokens, as in a list of names, even a perfect translation would score 0.
    short = all(len(split(line).split()) < _ORDER for line in lines)
    return BLEU(tokenize=chosen, effective_order=short, force=True, references=[lines])
