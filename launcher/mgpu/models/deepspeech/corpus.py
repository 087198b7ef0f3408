"""Transcribed clips as two flat arrays: features and character ids."""

import functools
import itertools
import os
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from mgpu.data import audio
from mgpu.data.sources import Skipped, SourceDigest, in_order
from mgpu.data.text import write_ids
from mgpu.errors import InputError
from mgpu.limits import core_count
from mgpu.models.deepspeech.alphabet import Alphabet, CharacterCounts
from mgpu.models.deepspeech.features import RATE, mfcc
from mgpu.models.deepspeech.manifest import Clip, clips
from mgpu.units import counted

_THREADS = min(8, core_count())
_Loaded = tuple[np.ndarray, list[int], int]
"""Features, character ids, and the number of samples."""


def store(folder: Path, split: str, csvs: Sequence[Path], alphabet: Alphabet, max_seconds: float) -> str:
    """Stores a split. Returns a line that says how much of it is used."""
    used = CharacterCounts(clips(csvs))
    used.require(alphabet)
    skipped, sources, frames, samples = Skipped(), SourceDigest(), array("i"), 0
    load = functools.partial(_load, alphabet=alphabet, max_seconds=max_seconds)

    def labels() -> Iterator[list[int]]:
        nonlocal samples
        with (folder / f"{split}.features").open("wb") as file, ThreadPoolExecutor(_THREADS) as pool:
            for clip, loaded in in_order(pool, load, clips(csvs)):
                sources.add(clip.audio)
                if isinstance(loaded, str):
                    skipped.add(loaded, clip.audio)
                    continue
                features, ids, count = loaded
                file.write(features.tobytes())
                frames.append(len(features))
                samples += count
                yield ids

    characters = write_ids(folder / f"{split}.ids", labels())
    if not frames:
        raise InputError(f"There is no usable clip in {', '.join(map(str, csvs))}{skipped}.")
    sources.write(folder / f"{split}.digest")
    np.save(folder / f"{split}.lengths.npy", np.column_stack([frames, characters]))
    return f"{counted(len(frames), 'clip')}, {samples / RATE:,.0f} s{used.folded(alphabet)}{skipped}"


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
