"""Transcribing audio, and scoring the transcripts."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from mgpu.data import audio
from mgpu.data.lines import prose
from mgpu.data.sources import files_in
from mgpu.errors import InputError
from mgpu.inference.trained import Trained
from mgpu.model import Examples, Generator, Scored
from mgpu.models.deepspeech import decode, features
from mgpu.models.deepspeech.alphabet import Alphabet
from mgpu.models.deepspeech.manifest import clips
from mgpu.models.deepspeech.settings import Decoding

_ROWS = 16
_LONGEST = 1800
"""A clip to transcribe may last this many seconds."""
_FRAMES = 16_000
"""A batch of several clips has at most this many, with its padding."""


def _require_short(path: Path) -> None:
    if audio.seconds(path) > _LONGEST:
        raise InputError(f"{path} lasts over {_LONGEST // 60} minutes. Cut it into shorter clips.")


def _features_if_any(path: Path) -> np.ndarray:
    """No frames for a clip that cannot be used. Preparing the data has named it among the skipped."""
    try:
        _require_short(path)
        return features.of_file(path)
    except InputError:
        return np.zeros((0, features.COEFFICIENTS), np.float32)


def _batches(clips: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Runs of neighbours. A long clip gets few, since all are padded to its length."""
    batch: list[np.ndarray] = []
    for clip in clips:
        padded = (len(batch) + 1) * max(map(len, [clip, *batch]))
        if batch and (len(batch) == _ROWS or padded > _FRAMES):
            yield batch
            batch = []
        batch.append(clip)
    if batch:
        yield batch


class Transcriber(Generator):
    """Turns audio into text, greedily or by beam search."""

    def __init__(self, alphabet: Alphabet, trained: Trained) -> None:
        def listen(features: tf.Tensor) -> dict[str, tf.Tensor]:
            return {"log_probabilities": trained.values({"features": features})["log_probabilities"]}

        spec = tf.TensorSpec([None, None, features.COEFFICIENTS])
        self._alphabet, self.functions = alphabet, {"listen": trained.function(listen, features=spec)}

    def _lexicon(self, path: Path | None) -> decode.Lexicon | None:
        if path is None:
            return None
        words, known = {word for tokens, _ in prose(path) for word in tokens}, self._alphabet.characters
        if not words:
            raise InputError(f"{path} holds no words.")
        spelt = (self._alphabet.encode(word, f"The word {word!r} in {path}") for word in sorted(words))
        return decode.Lexicon(spelt, known.index(" ") if " " in known else None, len(known) + 1)

    def _transcribe(self, clips: Iterable[np.ndarray], options: Decoding) -> Iterator[str]:
        """The text of each clip's features."""
        width, lexicon = options.beam_width, self._lexicon(options.words)
        for group in _batches(clips):
            length = max(1, *map(len, group))
            batch = np.stack([np.pad(clip, ((0, length - len(clip)), (0, 0))) for clip in group], 1)
            heard = self.functions["listen"](batch)["log_probabilities"].numpy()
            for row, clip in enumerate(group):
                own = heard[: len(clip), row]
                path = decode.beam_search(own, width, lexicon) if width > 1 or lexicon else decode.greedy(own)
                yield " ".join(self._alphabet.decode(path).split())

    def generate(self, inputs: Sequence[Path], options: Decoding) -> Iterator[str]:
        if not inputs:
            raise InputError("Name the audio files, folders or CSVs to transcribe, after the run.")
        paths: list[Path] = []
        for source in inputs:
            listed = {".csv", ".tsv"} & set(Path(source.name.lower()).suffixes[-2:])
            paths += [clip.audio for clip in clips([source])] if listed else files_in(source, audio.SUFFIXES)
        for path in paths:
            _require_short(path)
        yield from (f"{line}\n" for line in self._transcribe(map(features.of_file, paths), options))

    def score(self, files: Sequence[Path], examples: Examples, options: Decoding) -> Scored:
        """Scores every clip with sound and a transcript, however long. Each listed clip has an output."""
        references: list[str] = []

        def listed() -> Iterator[np.ndarray]:
            for clip in clips(files):
                heard = _features_if_any(clip.audio)
                spelt = self._alphabet.decode(self._alphabet.encode(clip.transcript, clip.where))
                references.append(" ".join(spelt.split()) if len(heard) else "")
                yield heard

        outputs = list(self._transcribe(listed(), options))
        scored = list(itertools.compress(outputs, references))
        return Scored(decode.error_rates(scored, list(filter(None, references))), outputs)
