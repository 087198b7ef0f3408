"""Transcribing audio, and scoring the transcripts."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.data import audio
from mgpu.data.lines import prose
from mgpu.data.order import fixed_batches
from mgpu.data.sources import files_in
from mgpu.errors import InputError
from mgpu.inference.trained import Trained
from mgpu.model import PADDING, Examples, Generator, Scored
from mgpu.models.deepspeech import decode, features
from mgpu.models.deepspeech.manifest import Alphabet, clips
from mgpu.models.deepspeech.settings import Decoding

_ROWS = 16
_LONGEST = 1800
"""Seconds in a clip to transcribe."""


class Transcriber(Generator):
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

    def _transcribe(self, clips: list[np.ndarray], width: int, lexicon: decode.Lexicon | None) -> list[str]:
        length = max(map(len, clips))
        batch = np.stack([np.pad(clip, ((0, length - len(clip)), (0, 0))) for clip in clips], 1)
        heard = self.functions["listen"](batch)["log_probabilities"].numpy()
        rows = (heard[: len(clip), row] for row, clip in enumerate(clips))
        paths = (
            decode.beam_search(row, width, lexicon) if width > 1 or lexicon else decode.greedy(row)
            for row in rows
        )
        return [" ".join(self._alphabet.decode(path).split()) for path in paths]

    def generate(self, inputs: Sequence[Path], options: Decoding) -> Iterator[str]:
        if not inputs:
            raise InputError("Name the audio files, folders or CSVs to transcribe, after the run.")
        paths: list[Path] = []
        lexicon = self._lexicon(options.words)
        for source in inputs:
            listed = {".csv", ".tsv"} & set(Path(source.name.lower()).suffixes[-2:])
            paths += [clip.audio for clip in clips([source])] if listed else files_in(source, audio.SUFFIXES)
        for path in paths:
            if audio.seconds(path) > _LONGEST:
                raise InputError(f"{path} lasts over {_LONGEST // 60} minutes. Cut it into shorter clips.")
        for start in range(0, len(paths), _ROWS):
            heard = [features.of_file(path) for path in paths[start : start + _ROWS]]
            yield from (f"{line}\n" for line in self._transcribe(heard, options.beam_width, lexicon))

    def score(self, files: Any, examples: Examples, options: Decoding) -> Scored:
        outputs, references = ([""] * len(examples.lengths) for _ in range(2))
        lexicon = self._lexicon(options.words)
        for indices in fixed_batches(examples, _ROWS):
            fields = examples.collate(indices, len(indices), examples.lengths[indices].max(axis=0))
            heard = [fields["features"][real, row] for row, real in enumerate(fields["frames"].T)]
            lines = self._transcribe(heard, options.beam_width, lexicon)
            for index, line, labels in zip(indices, lines, fields["labels"].T, strict=True):
                outputs[index], references[index] = line, self._alphabet.decode(labels[labels != PADDING])
        return Scored(decode.error_rates(outputs, references), outputs)
