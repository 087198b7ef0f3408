"""From a piece to 16-bar windows of melody, bass and drum tokens, and from tokens back to MIDI."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mgpu.models.musicvae.notes import Piece, TooLarge

SIZES = (90, 90, 512)
"""How many tokens melody, bass and drums have. In each, 0 means that nothing new happens."""
BARS = 16
STEPS = 16
"""Steps to the bar."""

NOTE_OFF = 1
PITCH_SHIFT = 19
"""A melody or bass note starts with the token `pitch - PITCH_SHIFT`."""

_MOST_BARS = 1024
_MOST_WINDOWS = 1_000_000
"""Places where a piece's windows could lie, over all choices of three instruments."""
_REST = 2
"""An instrument takes part in a bar if it sounds within this many bars of it."""
_DRUMS = {
    "kick": (36, 35),
    "snare": (38, 27, 28, 31, 32, 33, 34, 37, 39, 40, 56, 65, 66, 75, 85),
    "closed hi-hat": (42, 22, 44, 54, 68, 69, 70, 71, 73, 78, 80),
    "open hi-hat": (46, 26, 67, 72, 74, 79, 81),
    "low tom": (45, 29, 41, 43, 61, 64, 84),
    "mid tom": (48, 47, 60, 63, 77, 86, 87),
    "high tom": (50, 30, 62, 76, 83),
    "crash": (49, 52, 55, 57, 58),
    "ride": (51, 53, 59, 82),
}
"""The pitches behind each bit of a drum token, lowest bit first. The first pitch is the one written."""
_DRUM_TOKENS = np.array(
    [sum(1 << bit for bit, drum in enumerate(_DRUMS.values()) if pitch in drum) for pitch in range(128)]
)


_Roles = list[list[tuple[np.ndarray, np.ndarray]]]
"""The parts that could be a segment's melody, its bass and its drums."""


def _segments(piece: Piece) -> Iterator[tuple[float, float, float]]:
    """The start, end and qpm of each stretch that keeps one tempo and one metre of 16 sixteenths."""
    events = [(time, "qpm", qpm) for time, qpm in piece.tempos.tolist()]
    events += [(time, "metre", (above, below)) for time, above, below in piece.metres.tolist()]
    start = 0.0
    now: dict[str, Any] = {"qpm": 120.0, "metre": (4, 4)}
    for time, kind, value in [*sorted(events, key=lambda event: event[0]), (np.inf, "qpm", None)]:
        if value != now[kind]:
            if time > start and now["metre"][0] == now["metre"][1]:
                yield start, time, now["qpm"]
            start, now[kind] = time, value


def _line(pitch: np.ndarray, on: np.ndarray, off: np.ndarray, tokens: np.ndarray) -> None:
    """Fills in one voice: the highest note of each onset, until it ends or the next one begins."""
    order = np.lexsort((-pitch, on))
    order = order[(pitch[order] >= 21) & (pitch[order] <= 108)]
    kept = order[np.unique(on[order], return_index=True)[1]]
    pitch, on, off = pitch[kept], on[kept], off[kept]
    tokens[off[off < np.append(on[1:], len(tokens))]] = NOTE_OFF
    tokens[on] = pitch - PITCH_SHIFT


def _part(
    pitch: np.ndarray, on: np.ndarray, off: np.ndarray, bars: int, drums: bool
) -> tuple[np.ndarray, np.ndarray]:
    """An instrument's token at each step, and whether it takes part in each bar."""
    tokens = np.zeros(bars * STEPS, np.int16)
    if drums:
        np.bitwise_or.at(tokens, on, _DRUM_TOKENS[pitch])
    else:
        _line(pitch, on, off, tokens)
    bar = np.arange(bars)[:, None]
    return tokens, ((on // STEPS - _REST <= bar) & (bar <= (off - 1) // STEPS + _REST)).any(axis=1)


def _roles(notes: np.ndarray, on: np.ndarray, off: np.ndarray, bars: int) -> _Roles:
    program, drums = notes["program"], notes["is_drum"]
    roles = []
    for role in (~drums & (program < 32), ~drums & (program >= 32) & (program < 40), drums):
        role = role & (on < bars * STEPS)
        players = (role & (notes["instrument"] == i) for i in np.unique(notes["instrument"][role]))
        parts = (_part(notes["pitch"][its], on[its], off[its], bars, drums[its][0]) for its in players)
        roles.append([(tokens, present) for tokens, present in parts if tokens.any()])
    return roles


def _trios(roles: _Roles) -> Iterator[np.ndarray]:
    """The windows of one segment, for each choice of three instruments."""
    for trio in itertools.product(*roles):
        tokens, present = (np.column_stack(columns) for columns in zip(*trio, strict=True))
        good = np.logical_and.reduce(present, axis=1)
        good[:_REST], good[-_REST:] = present[:_REST].any(), present[-_REST:].any()
        firsts = np.flatnonzero(np.lib.stride_tricks.sliding_window_view(good, BARS).all(axis=1))
        yield tokens[firsts[:, None] * STEPS + np.arange(BARS * STEPS)]


def windows(piece: Piece) -> np.ndarray:
    """int16 [window, step, (melody, bass, drums)], ordered by segment, then instruments, then bar."""
    notes = piece.notes[np.argsort(piece.notes["start_time"], kind="stable")]
    starts = notes["start_time"].copy()  # Contiguous, or each search would copy it.
    segments, places = [], 0
    for start, end, qpm in _segments(piece):
        inside = notes[slice(*np.searchsorted(starts, [start, end]))]
        seconds = np.stack([inside["start_time"], np.minimum(inside["end_time"], end)]) - start
        on, off = np.minimum(seconds * (4 * qpm / 60) + 0.5, _MOST_BARS * STEPS).astype(int)
        off = np.maximum(off, on + 1)
        if (bars := min(-(-int(off.max(initial=0)) // STEPS), _MOST_BARS)) >= BARS:
            segments.append(_roles(inside, on, off, bars))
            places += math.prod(map(len, segments[-1])) * (bars - BARS + 1)
        if places > _MOST_WINDOWS:
            raise TooLarge(f"{piece.name} has instruments and bars for over {_MOST_WINDOWS:,} windows.")
    found = (some for roles in segments for some in _trios(roles))
    return np.concatenate([np.empty((0, BARS * STEPS, len(SIZES)), np.int16), *found])


def _held(line: list[int]) -> list[tuple[int, int, int]]:
    """The pitch, first step and end of each note in a melody or bass line."""
    events = itertools.pairwise([*(step for step, token in enumerate(line) if token), len(line)])
    return [(line[on] + PITCH_SHIFT, on, off) for on, off in events if line[on] != NOTE_OFF]


def _struck(line: list[int]) -> list[tuple[int, int, int]]:
    drums = list(enumerate(_DRUMS.values()))
    return [(drum[0], on, on + 1) for on, token in enumerate(line) for bit, drum in drums if token >> bit & 1]


def write_midi(tokens: np.ndarray, path: Path) -> None:
    """Writes [step, (melody, bass, drums)] at 120 qpm, which is 8 steps a second."""
    from pretty_midi import Instrument, Note, PrettyMIDI

    midi = PrettyMIDI(initial_tempo=120)
    midi.instruments = [
        Instrument(0, name="melody"),
        Instrument(33, name="bass"),
        Instrument(0, True, "drums"),
    ]
    for instrument, line in zip(midi.instruments, tokens.T.tolist(), strict=True):
        notes = _struck(line) if instrument.is_drum else _held(line)
        instrument.notes = [Note(80, pitch, on / 8, off / 8) for pitch, on, off in notes]
    midi.write(str(path))
