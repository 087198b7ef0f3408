"""Translating text, and scoring the translations."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import sacrebleu
import tensorflow as tf

from mgpu.data.text import END
from mgpu.inference.arrivals import sentence_groups
from mgpu.inference.trained import Trained
from mgpu.model import PADDING, Examples, Generator, Scored
from mgpu.models.nematus import bleu
from mgpu.models.nematus.beam import search
from mgpu.models.nematus.corpus import SIDES
from mgpu.models.nematus.parallel import ParallelText
from mgpu.models.nematus.settings import Data, Decoding
from mgpu.models.nematus.words import Subwords, Words

_WINDOW = 2000
"""Lines that are sorted by length together."""
_BATCH = 4096
"""A batch has at most this many source tokens times the beam's size."""
_LONGEST = 1000
"""Tokens in a line that is translated whole."""
_FULL_STOPS = (".", "!", "?", "\N{IDEOGRAPHIC FULL STOP}")


class Translator(Generator):
    """Translates lines by beam search, in batches of similar length."""

    def __init__(self, folder: Path, trained: Trained, data: Data) -> None:
        self._source, self._target = (Words(folder, side) for side in SIDES)
        self._data, self._subwords = data, Subwords(folder)
        specs = {"source": tf.TensorSpec([None, None], tf.int32), "beam_size": tf.TensorSpec([], tf.int32)}
        self.functions = {"translate": trained.function(functools.partial(search, trained), **specs)}

    def generate(self, inputs: Sequence[Path], options: Decoding) -> Iterator[str]:
        return (f"{line}\n" for line in self._translate(sentence_groups(inputs, _WINDOW), options.beam_size))

    def score(self, files: Sequence[Path], examples: Examples, options: Decoding) -> Scored:
        """Scores every line, also those too long to train on."""
        text = ParallelText(files, self._data.columns)
        references = bleu.references(text)
        outputs = list(self._translate([list(text.sentences(0))], options.beam_size))
        scores = {
            "bleu": bleu.metric(references, self._data.bleu_tokenizer).corpus_score(outputs, None).score,
            "chrf": sacrebleu.corpus_chrf(outputs, [references]).score,
        }
        return Scored(scores, outputs)

    def _translate(self, groups: Iterable[list[list[str]]], beam: int) -> Iterator[str]:
        """One line for each line. An empty one stays empty."""
        numbers = itertools.count(1)
        for group in groups:
            lines = [self._pieces(tokens, next(numbers)) for tokens in group]
            found = iter(self._search([piece for pieces in lines for piece in pieces], beam))
            for pieces in lines:
                yield self._target.decode(itertools.chain(*itertools.islice(found, len(pieces))))

    def _pieces(self, tokens: list[str], number: int) -> list[list[int]]:
        """The line's ids as sentences to translate. Only a very long line is more than one."""
        *ids, _ = self._source.encode(tokens)
        if len(ids) <= _LONGEST:
            return [[*ids, END]] if ids else []
        logging.getLogger("mgpu").warning(
            f"Line {number} has {len(ids):,} tokens, so it is translated a sentence at a time."
        )
        pieces: list[list[int]] = [[]]
        for i, token in zip(ids, self._subwords.split(tokens), strict=True):
            pieces[-1].append(i)
            if token.endswith(_FULL_STOPS) or len(pieces[-1]) == min(self._data.maxlen, _LONGEST):
                pieces.append([])
        return [[*piece, END] for piece in pieces if piece]

    def _search(self, sources: list[list[int]], beam: int) -> list[list[int]]:
        """Each source's translation, without its end mark. Sources of similar length share a batch."""
        found: list[list[int]] = [[] for _ in sources]
        waiting = sorted(range(len(sources)), key=lambda n: -len(sources[n]))
        while waiting:
            rows = max(_BATCH // (beam * len(sources[waiting[0]])), 1)
            batch, waiting = waiting[:rows], waiting[rows:]
            ids = itertools.zip_longest(*(sources[n] for n in batch), fillvalue=PADDING)
            best = self.functions["translate"](np.array(list(ids), np.int32), beam)["target"]
            for n, target in zip(batch, best.numpy().T.tolist(), strict=True):
                found[n] = list(itertools.takewhile(lambda i: i != END, target))
        return found
