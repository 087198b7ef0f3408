"""The conversation: each reply comes from a beam search that samples."""

import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from pydantic import ValidationError

from mgpu.data.lines import given_sentences
from mgpu.inference.trained import LOSS, Trained, Values
from mgpu.model import PADDING, Generator
from mgpu.models.chatbot.characters import Characters
from mgpu.models.chatbot.settings import Generation
from mgpu.models.language.network import Predictor
from mgpu.recipe.load import explain

_COLDEST = 1e-6


class Chat(Generator):
    """Replies to the user's lines, and keeps the conversation in the model's state."""

    def __init__(self, characters: Characters, trained: Trained) -> None:
        self._characters, self._predict = characters, Predictor(trained)
        self.functions = {"advance": self._predict.advance}

    def measures(self, values: Values) -> dict[str, tuple[Any, Any]]:
        count = tf.math.count_nonzero(values["target"] != PADDING)
        return {"bits_per_character": (values[LOSS] / math.log(2), count)}

    def generate(self, inputs: Sequence[Path], options: Generation) -> Iterator[str]:
        chance, state = np.random.default_rng(options.seed), self._predict.start
        prompt = "> " if not inputs and sys.stdin.isatty() else ""
        yield prompt
        for words in given_sentences(inputs):
            if words == ["--reset"]:
                state = self._predict.start
            elif words and re.match("--[a-z]", words[0]):  # A dash before a space is speech.
                change = {words[0][2:].replace("-", "_"): " ".join(words[1:])}
                try:
                    options = Generation.model_validate(options.model_dump() | change)
                except ValidationError as error:
                    print(*explain(error), sep="\n", file=sys.stderr)
                if "seed" in change:
                    chance = np.random.default_rng(options.seed)
            else:
                scores, state = self._read(f"> {' '.join(words)}\n> ", state)
                reply = ""
                for piece in self._reply(scores, state, options, chance):
                    reply += piece
                    yield piece
                _, state = self._read(reply, state)
            yield prompt

    def _read(self, text: str, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids = self._characters.encode(text)
        return self._predict(ids if len(ids) else self._characters.encode("\n"), state)

    def _reply(
        self, scores: np.ndarray, state: np.ndarray, options: Generation, chance: np.random.Generator
    ) -> Iterator[str]:
        """Characters as all beams come to agree on them, up to a line feed."""
        known, width = self._characters.known, options.beam_width
        beams, totals, said = [""], np.zeros(1), 0
        # The baseline rows have read only the current line.
        baseline_scores, baseline = self._read("> ", self._predict.start)
        for _ in range(options.n):
            scores = self._adjusted(scores - options.relevance * baseline_scores, options)
            drawn = np.argsort(-scores - chance.gumbel(size=scores.shape))[:, :width]
            candidates = (totals[:, None] + np.take_along_axis(scores, drawn, 1)).ravel()
            kept = np.argsort(-candidates - chance.gumbel(size=len(candidates)))[:width]
            kept = kept[candidates[kept] > -np.inf]
            parents, ids, totals = kept // drawn.shape[1], drawn.ravel()[kept], candidates[kept]
            beams = [beams[parent] + known[i] for parent, i in zip(parents, ids, strict=True)]
            agreed = os.path.commonprefix(beams)  # noqa: RUF071  These are not paths.
            if "\n" in agreed:
                break
            yield agreed[said:]
            said = len(agreed)
            scores, state = self._predict(ids, state[:, parents])
            if options.relevance:
                baseline_scores, baseline = self._predict(ids, baseline[:, parents])
                baseline = baseline * (ids != known.find("\n"))[:, None]
        yield beams[totals.argmax()][said:].partition("\n")[0] + "\n"

    def _adjusted(self, scores: np.ndarray, options: Generation) -> np.ndarray:
        """Log-probabilities without the mark that starts a turn, at the temperature, among the top n."""
        scores = scores.astype(np.float64) / max(options.temperature, _COLDEST)
        scores[:, self._characters.encode(">")] = -np.inf
        if 0 < options.topn < scores.shape[1]:
            scores[scores < np.sort(scores)[:, -options.topn, None]] = -np.inf
        return scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
