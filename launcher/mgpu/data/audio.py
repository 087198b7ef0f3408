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

from mgpu.errors import InputError

SUFFIXES = (".wav", ".flac")
LONGEST = 12 * 3600
"""Seconds in a file."""
_BLOCK = 1 << 18
_UNKNOWN_SIZE = 0x7FFF0000
"""A program that writes a wav file to a pipe cannot know its size, and declares at least this."""


@contextmanager
def _open(path: Path) -> Iterator[soundfile.SoundFile]:
    if not os.path.isfile(path):
        raise InputError(f"There is no audio file {path}.")
    try:
        with soundfile.SoundFile(os.fsencode(path)) as file:
            # libsndfile reads what is left of a truncated wav file, and tells only its log.
            sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
            if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
                raise InputError(f"{path} is shorter than its header says. Copy it again.")
            yield file
    except (soundfile.SoundFileError, TypeError):  # The second is for a .raw file, which has no header.
        raise InputError(f"{path} cannot be read as audio. Give a whole wav or FLAC file.") from None


def seconds(path: Path) -> float:
    """The duration, from the header alone."""
    with _open(path) as file:
        return file.frames / file.samplerate


def blocks(path: Path, rate: int) -> Iterator[np.ndarray]:
    """The mean of the channels at `rate`, in float32, a few seconds at a time."""
    with _open(path) as file:
        if file.frames > LONGEST * file.samplerate:
            raise InputError(f"{path} lasts over {LONGEST // 3600} hours. Cut it into several files.")
        resampler, size = soxr.ResampleStream(file.samplerate, rate, 1), min(_BLOCK, 60 * file.samplerate)
        while len(block := file.read(size, "float32", always_2d=True)):
            if not np.isfinite(block).all():
                raise InputError(f"{path} holds samples that are not finite numbers. Export it again.")
            yield resampler.resample_chunk(block.mean(axis=1)).clip(-1, 1)  # Resampling overshoots.
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True).clip(-1, 1)


def read(path: Path, rate: int) -> np.ndarray:
    """All of the `blocks`."""
    if not len(samples := np.concatenate([*blocks(path, rate)])):
        raise InputError(f"{path} holds no samples.")
    return samples


def write(path: Path, samples: np.ndarray, rate: int) -> None:
    """Writes a 16-bit wav file."""
    encoded = io.BytesIO()  # libsndfile would report a full disk or a missing folder as "System error".
    soundfile.write(encoded, samples, rate, "PCM_16", format="WAV")
    path.write_bytes(encoded.getbuffer())
