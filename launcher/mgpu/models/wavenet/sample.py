"""Synthetic recordings: tunes of plucked notes on a pentatonic scale."""

from pathlib import Path

import numpy as np

from mgpu.data import audio
from mgpu.data.order import scramble
from mgpu.model import Split

_RATE = 16_000
_SEMITONES = np.array([0, 2, 4, 7, 9, 12, 14, 16])


def _tune(key: int) -> np.ndarray:
    """Five seconds. The overtone stays below 2 kHz, so the recipes' low rates keep it."""
    hertz = 220 * 2 ** (_SEMITONES[scramble(np.arange(20), key) % len(_SEMITONES)] / 12)
    time = np.arange(_RATE // 4) / _RATE
    phase = 2 * np.pi * np.outer(hertz, time)
    # It starts and ends at zero, so that notes join without a click.
    loudness = np.minimum(1, 100 * np.minimum(time, time[::-1])) * np.exp(-6 * time)
    return (loudness * (0.5 * np.sin(phase) + 0.2 * np.sin(2 * phase))).ravel()


def write(folder: Path) -> dict[Split, Path]:
    """Writes the splits, which share no tune, and returns their folders."""
    for split, tunes in (("train", range(6)), ("valid", range(6, 7))):
        (folder / split).mkdir(exist_ok=True)
        for tune in tunes:
            # Spread out, since keys that differ in their low bits alone only reorder small values.
            audio.write(folder / split / f"tune-{tune}.wav", _tune(tune << 32), _RATE)
    return {"train": folder / "train", "valid": folder / "valid"}
