"""Continuing lines of text."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mgpu.data.lines import given_sentences
from mgpu.data.text import END, Dictionary
from mgpu.inference.trained import Trained
from mgpu.model import Generator
from mgpu.models.language.network import Predictor
from mgpu.models.lstm_lm.settings import Generation


class Continuer(Generator):
    """Samples words until each given line ends."""

    def __init__(self, dictionary: Dictionary, trained: Trained) -> None:
        self._dictionary, self._predict = dictionary, Predictor(trained)
        self.functions = {"advance": self._predict.advance}

    def generate(self, inputs: Sequence[Path], options: Generation) -> Iterator[str]:
        chance, predict, words = np.random.default_rng(options.seed), self._predict, self._dictionary
        for prompt in given_sentences(inputs):
            scores, state = predict([END, *words.encode(prompt)[:-1]], predict.start)
            ids: list[int] = []
            while len(ids) < options.length and END not in ids:
                known = scores[0, : words.size]
                ids.append(int(np.argmax(known + options.temperature * chance.gumbel(size=len(known)))))
                scores, state = predict(ids[-1:], state)
            yield " ".join([*prompt, *words.decode(ids)]) + "\n"
