"""From CTC's [frames, classes] log-probabilities, blank last, to character ids; and scoring the text."""

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein


def greedy(log_probabilities: np.ndarray) -> list[int]:
    blank = log_probabilities.shape[1] - 1
    return [i for i, _ in itertools.groupby(log_probabilities.argmax(axis=1).tolist()) if i != blank]


class Lexicon:
    """The words that a search may spell, as a trie. A node is a number, and 0 is the start of a word."""

    def __init__(self, words: Iterable[list[int]], space: int | None, classes: int) -> None:
        self._edges: dict[tuple[int, int], int] = {}
        self._classes, self.ends = classes, {0}
        """The nodes at which a text may end."""
        for word in words:
            node = 0
            for character in word:
                node = self._edges.setdefault((node, character), len(self._edges) + 1)
            self.ends.add(node)
        if space is not None:
            self._edges |= {(node, space): 0 for node in self.ends}
        self.following = functools.cache(self._following)

    def _following(self, node: int) -> np.ndarray:
        """The node that each class leads to, or -1."""
        return np.array([self._edges.get((node, character), -1) for character in range(self._classes)])


def beam_search(log_probabilities: np.ndarray, width: int, lexicon: Lexicon | None = None) -> list[int]:
    """The likeliest labelling, summed over its alignments, keeping `width` prefixes after each frame."""
    classes = log_probabilities.shape[1]
    # Prefixes are numbered by their key: the parent's number times `classes`, plus the last character.
    # The empty one is number 0. Its key gives it no parent, and the blank as its last character.
    numbers, nodes = {-1: 0}, {0: 0}
    keys, beam = np.array([-1]), np.array([0])
    # The log-probabilities of each prefix's alignments that end in a blank, and in its last character.
    closed, running = np.array([0.0]), np.array([-np.inf])
    for frame in log_probabilities.astype(np.float64):
        parents, last = np.divmod(keys, classes)
        total = np.logaddexp(closed, running)
        extended = total[:, None] + frame
        extended[np.arange(len(beam)), last] = closed + frame[last]  # A doubled letter needs a blank.
        extended[:, -1] = -np.inf
        if lexicon:
            following = np.array([lexicon.following(nodes[number]) for number in beam.tolist()])
            extended[following < 0] = -np.inf
        closed, running = total + frame[-1], running + frame[last]

        # An extension that is in the beam already adds to that entry.
        rows = np.searchsorted(beam, parents)  # A parent is numbered before its child, so this is in range.
        known = beam[rows] == parents
        running[known] = np.logaddexp(running[known], extended[rows[known], last[known]])
        extended[rows[known], last[known]] = -np.inf

        scores = np.concatenate([np.logaddexp(closed, running), extended.ravel()])
        best = np.argpartition(-scores, min(width, len(scores)) - 1)[:width]
        best = best[scores[best] != -np.inf]
        kept, new = best[best < len(beam)], best[best >= len(beam)]
        rows, characters = np.divmod(new - len(beam), classes)
        added = beam[rows] * classes + characters
        named = np.array([numbers.setdefault(key, len(numbers)) for key in added.tolist()], int)
        if lexicon:
            nodes.update(zip(named.tolist(), following[rows, characters].tolist(), strict=True))

        order = np.argsort(beam := np.concatenate([beam[kept], named]))
        beam, keys = beam[order], np.concatenate([keys[kept], added])[order]
        closed = np.concatenate([closed[kept], np.full(len(new), -np.inf)])[order]
        running = np.concatenate([running[kept], scores[new]])[order]

    whole = [not lexicon or nodes[number] in lexicon.ends for number in beam.tolist()]
    ids, key_of, number = [], list(numbers), int(beam[np.lexsort([np.logaddexp(closed, running), whole])[-1]])
    while number:
        number, character = divmod(key_of[number], classes)
        ids.append(character)
    return ids[::-1]


def error_rates(hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Edits over the whole set, as a fraction of the references' words and of their characters."""
    return {
        "wer": _rate([text.split() for text in hypotheses], [text.split() for text in references]),
        "cer": _rate(hypotheses, references),
    }


def _rate(hypotheses: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> float:
    edits = sum(Levenshtein.distance(*pair) for pair in zip(hypotheses, references, strict=True))
    return edits / max(1, sum(map(len, references)))
