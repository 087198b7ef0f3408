"""A synthetic corpus: digits spelled out, with a tone for each letter."""

from pathlib import Path

import numpy as np

from mgpu.data import audio
from mgpu.data.order import scramble
from mgpu.model import Split
from mgpu.models.deepspeech.alphabet import Alphabet
from mgpu.models.deepspeech.features import RATE

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_LETTER = RATE * 80 // 1000


def _speak(text: str, key: int) -> np.ndarray:
    # Evenly spaced in mel, so that the features tell all neighbours apart equally well.
    hertz = 700 * np.expm1(0.3 + 0.075 * np.array(Alphabet.DEFAULT.encode(text)))
    # Each tone swells and fades, which separates a doubled letter.
    tones = np.sin(2 * np.pi * np.outer(hertz, np.arange(_LETTER)) / RATE) * np.hanning(_LETTER)
    samples = np.pad(tones.ravel(), RATE // 16 + key)  # The margin shifts the tones against the frames.
    # Digital silence would give log-energies far outside those of any recording.
    return 0.3 * samples + 0.01 * (scramble(np.arange(len(samples)), key) / 2**64 - 0.5)


def write(folder: Path) -> dict[Split, tuple[Path, ...]]:
    """Writes the splits, which share no transcript, and returns their CSVs."""
    numbers = [str(n)[1:] for n in scramble(np.arange(130), 0).tolist()]  # A first digit is not uniform.
    phrases = (" ".join(_DIGITS[int(d)] for d in digits[: 3 + i % 3]) for i, digits in enumerate(numbers))
    texts = list(enumerate(dict.fromkeys(phrases)))
    for split, part in (("train", texts[16:112]), ("valid", texts[:16])):
        lines = ["wav_filename,wav_filesize,transcript\n"]
        for i, text in part:
            path = folder / f"{split}-{i:03}.wav"
            audio.write(path, _speak(text, 3 * i), RATE)
            lines.append(f"{path.name},{path.stat().st_size},{text}\n")
        (folder / f"{split}.csv").write_text("".join(lines), encoding="utf-8")
    return {"train": (folder / "train.csv",), "valid": (folder / "valid.csv",)}
