"""A synthetic corpus: numbers and dates, spelled out in English and German."""

import random
from collections.abc import Callable
from pathlib import Path

from mgpu.model import Split

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_ONES = [*_UNITS.split(), "sixteen", "seventeen", "eighteen", "nineteen"]
_TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_EINHEITEN = "null ein zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn fünfzehn"
_EINER = [*_EINHEITEN.split(), "sechzehn", "siebzehn", "achtzehn", "neunzehn"]
_ZEHNER = ["", "", "zwanzig", "dreißig", "vierzig", "fünfzig", "sechzig", "siebzig", "achtzig", "neunzig"]
_MONTHS = "January February March April May June July August September October November December"
_MONATE = "Januar Februar März April Mai Juni Juli August September Oktober November Dezember"


def _english(n: int) -> list[str]:
    for unit, word in ((1000, "thousand"), (100, "hundred")):
        if n >= unit:
            return [*_english(n // unit), word, *_english(n % unit)]
    if n >= 20:
        return [_TENS[n // 10], *_english(n % 10)]
    return [_ONES[n]] if n else []


def _german(n: int, last: bool = True) -> list[str]:
    for unit, word in ((1000, "tausend"), (100, "hundert")):
        if n >= unit:
            return [*_german(n // unit, False), word, *_german(n % unit, last)]
    if n >= 20:
        return [_EINER[n % 10], "und", _ZEHNER[n // 10]] if n % 10 else [_ZEHNER[n // 10]]
    return ["eins" if n == 1 and last else _EINER[n]] if n else []


def _phrase(below: Callable[[int], int]) -> tuple[list[str], list[str]]:
    if below(5):
        number = 1 + below(10 ** (3 + below(4)) - 1)
        return _english(number), _german(number)
    month, year = below(12), 1000 + below(1500)
    return ["in", _MONTHS.split()[month], *_english(year)], ["im", _MONATE.split()[month], *_german(year)]


def _pair(below: Callable[[int], int], maxlen: int) -> tuple[str, str]:
    """One phrase, and more while they fit in a random length. No translation is shorter than its source."""
    length, (english, german) = 1 + below(maxlen), _phrase(below)
    while len(german) + len((more := _phrase(below))[1]) < length:
        english, german = [*english, ",", *more[0]], [*german, ",", *more[1]]
    return " ".join(english), " ".join(german)


def write(folder: Path, maxlen: int) -> dict[Split, tuple[Path, Path]]:
    """Writes the splits, which share no sentence, and returns their files."""
    chance = random.Random(0)

    def below(limit: int) -> int:
        return int(chance.random() * limit)  # Only random() is promised to be stable across Pythons.

    pairs = list(dict.fromkeys(_pair(below, maxlen) for _ in range(12_000)))
    files = {}
    parts: dict[Split, list[tuple[str, str]]] = {"valid": pairs[:200], "train": pairs[200:]}
    for split, lines in parts.items():
        files[split] = (folder / f"{split}.en", folder / f"{split}.de")
        for side, path in enumerate(files[split]):
            path.write_text("".join(f"{pair[side]}\n" for pair in lines), encoding="utf-8")
    return files
