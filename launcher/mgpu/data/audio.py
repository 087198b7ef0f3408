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
_BLOCK = 1 << 18
_UNKNOWN_SIZE = 0x7FFF0000
"""A program that writes a wav file to a pipe cannot know its size, and declares at least this."""


@contextmanager
def _open(path: Path) -> Iterator[soundfile.SoundFile]:
    if not path.is_file():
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


def read(path: Path, rate: int) -> np.ndarray:
    """The mean of the channels at `rate`, in float32."""
    parts = []
    with _open(path) as file:
        # In blocks, since a long recording is many times larger before it is mixed and resampled.
        resampler = soxr.ResampleStream(file.samplerate, rate, 1)
        while len(block := file.read(_BLOCK, "float32", always_2d=True)):
            if not np.isfinite(block).all():
                raise InputError(f"{path} holds samples that are not finite numbers. Export it again.")
            parts.append(resampler.resample_chunk(block.mean(axis=1)))
        samples = np.concatenate([*parts, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])
    if not len(samples):
        raise InputError(f"{path} holds no samples.")
    return samples.clip(-1, 1, out=samples)  # Resampling overshoots.


def write(path: Path, samples: np.ndarray, rate: int) -> None:
    """Writes a 16-bit wav file."""
    encoded = io.BytesIO()  # libsndfile would report a full disk or a missing folder as "System error".
    soundfile.write(encoded, samples, rate, "PCM_16", format="WAV")
    path.write_bytes(encoded.getbuffer())
