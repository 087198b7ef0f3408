"""Batches for validation, cut so that its long examples need no more memory than training was planned for."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mgpu.data.order import fixed_batches, longest
from mgpu.engine.feed import Batch, Feed
from mgpu.model import Examples


class ValidationFeed:
    """Batches the validation data, in smaller batches where examples are longer than training's.

    Where each shape costs a compilation, both kinds are padded to their longest.
    """

    def __init__(self, examples: Examples, training: Feed, parts: int) -> None:
        """Each batch is cut into `parts` more, except where rows are streams."""
        self._examples, splitter = examples, training.splitter
        usual, widest = splitter.longest, tuple(np.maximum(splitter.longest, longest(examples)).tolist())
        self.outgrows_training = widest != usual
        self._groups: list[tuple[Feed, list[np.ndarray]]] = []

        def add(lengths: tuple[int, ...], size: int, batches: list[np.ndarray]) -> None:
            shapes = (lengths,) if splitter.shapes else ()
            own = replace(splitter, batch_size=size, longest=lengths, shapes=shapes)
            self._groups.append((replace(training, splitter=own), batches))

        batches = fixed_batches(examples, splitter.batch_size)
        if examples.order == "streams":
            add(widest, splitter.batch_size, batches)
            return
        order = np.concatenate(batches)
        long = (examples.lengths[order] > usual).any(axis=1)
        for lengths, indices in ((widest, order[long]), (usual, order[~long])):
            size = max(int(splitter.batch_size * np.divide(usual, lengths).min()) // parts, 1)
            if len(indices):
                add(lengths, size, np.split(indices, range(size, len(indices), size)))

    def batches(self) -> Iterator[Batch]:
        """Gives every example once."""
        for feed, batches in self._groups:
            yield from (feed.batch(self._examples, indices, step=0) for indices in batches)

    def largest(self) -> list[Batch]:
        """One batch of each kind, padded as far as any can be."""
        return [feed.padded(self._examples, feed.splitter.longest) for feed, _ in self._groups]
