"""Synthetic trios: a motif that follows four chords, over a bass line and a beat."""

import itertools
from pathlib import Path

import numpy as np

from mgpu.data.order import scramble
from mgpu.model import Split
from mgpu.models.musicvae.trios import BARS, NOTE_OFF, PITCH_SHIFT, write_midi

_PIECES: dict[Split, int] = {"train": 52, "valid": 4}
_WINDOWS = 5
_MAJOR = (0, 2, 4, 5, 7, 9, 11)
_KEYS = (0, 2, 5, 7)
_CHORDS = ((0, 4, 5, 3), (0, 5, 3, 4), (0, 1, 4, 0), (0, 3, 0, 4))
# A character a step: a digit starts the note that many degrees above the chord's root, "-" holds, "." rests.
_MOTIFS = ("0---2---4---2-..", "4-2-0-----..2---", "0--2--4-7-----..", "7---4-..4-2-0---")
_BASSES = ("0-----..0-----..", "0---..0-4-----..", "0-----4-----0-..")
# A digit is a drum token: the sum of 1 for the kick, 2 for the snare and 4 for the closed hi-hat.
_BEATS = ("5000200050002000", "1000600010106000", "1040200010402000")


def _bar(pattern: str, tonic: int, chord: int) -> list[int]:
    tokens = []
    for before, mark in itertools.pairwise(f".{pattern}"):
        if mark.isdigit():
            octave, degree = divmod(chord + int(mark), len(_MAJOR))
            tokens.append(tonic + 12 * octave + _MAJOR[degree] - PITCH_SHIFT)
        else:
            tokens.append(NOTE_OFF if mark == "." and before != "." else 0)
    return tokens


def _tune(key: int, chords: tuple[int, ...], motif: str, bass: str, beat: str) -> np.ndarray:
    bars = [
        (_bar(motif, 60 + key, chord), _bar(bass, 36 + key, chord), [*map(int, beat)])
        for chord in itertools.islice(itertools.cycle(chords), BARS + _WINDOWS - 1)
    ]
    return np.concatenate(bars, axis=1).T


def write(folder: Path) -> dict[Split, Path]:
    """Writes the splits, which share their ingredients but no tune, and returns their folders."""
    recipes = list(itertools.product(_KEYS, _CHORDS, _MOTIFS, _BASSES, _BEATS))
    order = iter(np.argsort(scramble(np.arange(len(recipes)), 0)))
    for split, pieces in _PIECES.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        for number in range(pieces):
            write_midi(_tune(*recipes[next(order)]), folder / split / f"{number:02}.mid")
    return {split: folder / split for split in _PIECES}
