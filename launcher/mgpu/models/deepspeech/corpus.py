"""Transcribed clips as two flat arrays: features and character ids."""

import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mgpu.data import audio
from mgpu.data.sources import Skipped
from mgpu.data.text import write_ids
from mgpu.errors import InputError
from mgpu.models.deepspeech.features import RATE, mfcc
from mgpu.models.deepspeech.manifest import Alphabet, Clip, clips

_THREADS = min(8, os.cpu_count() or 1)
_AHEAD = 64
"""Clips decoded at a time, which bounds memory."""
_Loaded = tuple[np.ndarray, list[int], int]
"""Features, character ids, and the number of samples."""


def store(folder: Path, split: str, csvs: Sequence[Path], alphabet: Alphabet, max_seconds: float) -> str:
    """Stores a split. Returns a line that says how much of it is used."""
    listed = clips(csvs)
    for clip in listed:  # A stray character should stop the run now, not after an hour of decoding.
        alphabet.encode(clip.transcript, clip.where)
    skipped, frames, samples = Skipped(), [], []

    def labels() -> Iterator[list[int]]:
        with (folder / f"{split}.features").open("wb") as file:
            for clip, loaded in zip(listed, _load_all(listed, alphabet, max_seconds), strict=True):
                if isinstance(loaded, str):
                    skipped.add(loaded, clip.audio)
                    continue
                features, ids, count = loaded
                file.write(features.tobytes())
                frames.append(len(features))
                samples.append(count)
                yield ids

    characters = write_ids(folder / f"{split}.ids", labels())
    if not frames:
        raise InputError(f"There is no usable clip in {', '.join(map(str, csvs))}{skipped}.")
    np.save(folder / f"{split}.lengths.npy", np.column_stack([frames, characters]).astype(np.int32))
    return f"{len(frames):,} clip{'s' * (len(frames) > 1)}, {sum(samples) / RATE:,.0f} s{skipped}"


def _load_all(listed: list[Clip], alphabet: Alphabet, max_seconds: float) -> Iterator[_Loaded | str]:
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(listed), _AHEAD):
            yield from pool.map(
                lambda clip: _load(clip, alphabet, max_seconds), listed[start : start + _AHEAD]
            )


def _load(clip: Clip, alphabet: Alphabet, max_seconds: float) -> _Loaded | str:
    """The clip, or the reason to skip it."""
    ids = alphabet.encode(clip.transcript)
    if not ids:
        return "without a transcript"
    if not os.path.exists(clip.audio):  # Path.exists raises for a name that is too long.
        return "missing"
    try:
        if audio.seconds(clip.audio) > max_seconds:
            return f"over {max_seconds:g} s"
        samples = audio.read(clip.audio, RATE)
    except InputError:
        return "unreadable"
    features = mfcc(samples)
    # CTC needs a blank between equal neighbours. With fewer frames the loss is infinite.
    if len(features) < len(ids) + sum(a == b for a, b in itertools.pairwise(ids)):
        return "too short for the transcript"
    return features, ids, len(samples)
