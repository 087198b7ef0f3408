"""Audio files as mono samples in [-1, 1]."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr

from mgpu.data import mp3
from mgpu.errors import InputError

SUFFIXES = (".wav", ".flac", ".mp3")
LONGEST = 12 * 3600
"""A file may last this many seconds."""
_BLOCK = 1 << 18
_UNKNOWN_SIZE = 0x7FFF0000
"""A program that writes a wav file to a pipe cannot know its size, and declares at least this."""
_LOUDEST = 100
"""Far past the overshoot of any float file whose full scale is 1."""
_MP3_MARGIN = 5 * 1152
"""Samples in an MP3 file that need not be sound: its header frame, and the encoder's delay and padding."""


class _File(soundfile.SoundFile):
    @property
    def counted(self) -> bool:
        """A FLAC file that was written to a pipe does not know its length."""
        return self.frames < 2**62

    def seekable(self) -> bool:
        """soundfile seeks after each read if it can, which fails at the end of such a file.

        In an MP3 file, a seek also loses the bits that a frame borrows from earlier ones.
        """
        return self.counted and self.format != "MP3" and super().seekable()


def _check_length(path: Path, file: _File) -> None:
    """libsndfile reads a part of these files, and tells at most its log."""
    sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
    rf64 = re.search(r"count \d+ does not match value from 'ds64' chunk of (\d+)", file.extra_info)
    cut = (sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE) or (rf64 and file.frames < int(rf64[1]))
    if file.format == "MP3":
        samples, declared = mp3.length(path)
        cut = declared and file.frames > samples + _MP3_MARGIN
        if file.frames < 0.999 * samples - _MP3_MARGIN:
            raise InputError(f"{path} is longer than its first frame says. Encode it again, or as FLAC.")
    if cut:
        raise InputError(f"{path} is shorter than its header says. Copy it again.")


@contextmanager
def _open(path: Path) -> Iterator[_File]:
    if not os.path.isfile(path):
        raise InputError(f"There is no audio file {path}.")
    try:
        with _File(os.fsencode(path)) as file:
            _check_length(path, file)
            yield file
    except (soundfile.SoundFileError, TypeError):  # The second is for a .raw file, which has no header.
        raise InputError(f"{path} cannot be read as audio. Give a whole wav, FLAC or MP3 file.") from None


def seconds(path: Path) -> float:
    """The duration, from the header if it says. Counting stops once past `LONGEST`."""
    with _open(path) as file:
        frames = file.frames if file.counted else 0
        while not file.counted and frames <= LONGEST * file.samplerate:
            if not (count := len(file.read(_BLOCK, "int16"))):
                break
            frames += count
        return frames / file.samplerate


def blocks(path: Path, rate: int) -> Iterator[np.ndarray]:
    """The mean of the channels at `rate`, in float32, a few seconds at a time."""
    if seconds(path) > LONGEST:
        raise InputError(f"{path} lasts over {LONGEST // 3600} hours. Cut it into several files.")
    with _open(path) as file:
        resampler, size = soxr.ResampleStream(file.samplerate, rate, 1), min(_BLOCK, 60 * file.samplerate)
        while len(block := file.read(size, "float32", always_2d=True)):
            if not (abs(block) < _LOUDEST).all():
                raise InputError(f"{path} holds samples that are not numbers near -1 to 1. Export it again.")
            yield resampler.resample_chunk(block.mean(axis=1)).clip(-1, 1)  # Resampling overshoots.
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True).clip(-1, 1)


def read(path: Path, rate: int) -> np.ndarray:
    """Joins all of the `blocks`."""
    if not len(samples := np.concatenate([*blocks(path, rate)])):
        raise InputError(f"{path} holds no samples.")
    return samples


def write(path: Path, samples: np.ndarray, rate: int) -> None:
    """Writes a 16-bit wav file."""
    encoded = io.BytesIO()  # libsndfile would report a full disk or a missing folder as "System error".
    soundfile.write(encoded, samples, rate, "PCM_16", format="WAV")
    path.write_bytes(encoded.getbuffer())
