"""Translating text, and scoring the translations."""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import sacrebleu
import tensorflow as tf

from mgpu.data.lines import given_sentences, sentences
from mgpu.errors import InputError
from mgpu.inference.trained import Trained
from mgpu.model import PADDING, Examples, Generator, Scored
from mgpu.models.nematus.beam import search
from mgpu.models.nematus.corpus import SIDES, count_pairs
from mgpu.models.nematus.settings import Decoding
from mgpu.models.nematus.words import Words, unmarked

_WINDOW = 2000
"""Lines that are sorted by length together."""
_BATCH = 4096
"""Source tokens times the beam's size."""
_LONGEST = 1000


class Translator(Generator):
    def __init__(self, folder: Path, trained: Trained) -> None:
        self._source, self._target = (Words.read(folder, side) for side in SIDES)
        specs = {"source": tf.TensorSpec([None, None], tf.int32), "beam_size": tf.TensorSpec([], tf.int32)}
        self.functions = {"translate": trained.function(functools.partial(search, trained), **specs)}

    def generate(self, inputs: Sequence[Path], options: Decoding) -> Iterator[str]:
        window = 1 if not inputs and sys.stdin.isatty() else _WINDOW
        return (f"{line}\n" for line in self._translate(given_sentences(inputs), options.beam_size, window))

    def score(self, files: Sequence[Path], examples: Examples, options: Decoding) -> Scored:
        """Of every line, also those too long to train on. The text is tokenised already."""
        count = count_pairs(files)
        source, target = (itertools.islice(sentences(path), count) for path in files)
        outputs = list(self._translate(source, options.beam_size, _WINDOW))
        references = [[*map(unmarked, target)]]
        bleu = sacrebleu.corpus_bleu(outputs, references, tokenize="none", force=True)
        return Scored({"bleu": bleu.score, "chrf": sacrebleu.corpus_chrf(outputs, references).score}, outputs)

    def _translate(self, lines: Iterable[list[str]], beam: int, window: int) -> Iterator[str]:
        """One line for each line. An empty one stays empty."""
        numbered = enumerate(map(self._source.encode, lines), 1)
        while sources := dict(itertools.islice(numbered, window)):
            waiting = sorted((n for n in sources if len(sources[n]) > 1), key=lambda n: -len(sources[n]))
            if waiting and len(sources[waiting[0]]) > _LONGEST + 1:
                raise InputError(f"Line {waiting[0]} has over {_LONGEST} tokens. Give one sentence a line.")
            found = dict.fromkeys(sources, "")
            while waiting:
                rows = max(_BATCH // (beam * len(sources[waiting[0]])), 1)
                batch, waiting = waiting[:rows], waiting[rows:]
                ids = itertools.zip_longest(*(sources[n] for n in batch), fillvalue=PADDING)
                best = self.functions["translate"](np.array(list(ids), np.int32), beam)["target"]
                found.update(zip(batch, map(self._target.decode, best.numpy().T.tolist()), strict=True))
            yield from found.values()
