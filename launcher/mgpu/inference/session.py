"""What `mgpu evaluate`, `generate` and `export` do with a saved run."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from mgpu.data.learnt import copy_learnt
from mgpu.data.order import fixed_batches
from mgpu.engine.chain import field_specs
from mgpu.engine.feed import collate, noise_keys
from mgpu.errors import InputError
from mgpu.files import filling
from mgpu.inference.trained import LOSS, Trained
from mgpu.model import Examples, Generator
from mgpu.run.folder import Saved

_ROWS = 32


class InferenceSession:
    """A saved run, loaded on one device to evaluate, generate or export."""

    def __init__(self, saved: Saved) -> None:
        self._saved, task = saved, saved.recipe.task()
        self._trained = Trained(task, saved.learnt, saved.checkpoint)
        self._generator = task.generator(saved.learnt, self._trained)

    @property
    def generator(self) -> Generator:
        if self._generator is None:
            name = self._saved.recipe.model.name
            raise InputError(f"The model {name} has no generator, so it can only be trained and evaluated.")
        return self._generator

    def evaluate(self, files: Any, examples: Examples, options: Any) -> dict[str, float]:
        """All that `measure` finds, and the task's metrics."""
        scores = self.measure(examples)
        if self._generator:
            scores |= self._generator.score(files, examples, options).scores
        return scores

    def measure(self, examples: Examples) -> dict[str, float]:
        """The loss per token, as validation finds it, and the generator's measures."""
        trained, generator = self._trained, self._generator

        def tally(fields: dict[str, tf.Tensor], states: Any) -> Any:
            values = trained.values(fields, states)
            return values[LOSS], generator.measures(values) if generator else {}, values.states

        specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), self._starts(1))
        function = trained.function(tally, fields=field_specs(examples), states=specs)
        batch_size = self._saved.recipe.train.batch_size
        if examples.order == "streams":  # The batch size decides where each stream starts.
            return self._means(function, examples, batch_size)
        rows = min(batch_size, _ROWS)
        while rows > 1:
            try:
                return self._means(function, examples, rows)
            except tf.errors.ResourceExhaustedError:
                rows //= 2
        return self._means(function, examples, 1)

    def _starts(self, rows: int) -> dict[str, list[tf.Tensor]]:
        return {layer.name: layer.initial_state(rows) for layer in self._trained.carrying}

    def _means(self, tally: Callable[..., Any], examples: Examples, batch_size: int) -> dict[str, float]:
        batches, streams = fixed_batches(examples, batch_size), examples.order == "streams"
        states, sums, counts = self._starts(len(batches[0])), Counter[str](), Counter[str]()
        for indices in batches:
            rows, lengths = len(batches[0] if streams else indices), examples.lengths[indices]
            keys = noise_keys(indices, self._saved.recipe.train.seed, 0)
            fields = collate(examples, indices, keys, 0, rows, lengths.max(axis=0))
            loss, measures, states = tally(fields, states if streams else self._starts(rows))
            for name, (total, count) in {"loss": (loss, lengths[:, -1].sum()), **measures}.items():
                sums.update({name: float(total)})
                counts[name] += int(count)
        return {name: total / counts[name] if counts[name] else math.nan for name, total in sums.items()}

    def export(self, folder: Path) -> None:
        """A SavedModel with one signature for each function. It gets its name once it is complete."""
        module, functions = tf.Module(), self.generator.functions
        module.weights = list(self._trained.variables.values())
        for name, function in functions.items():
            setattr(module, name, function)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filling(folder), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch, "model")
            tf.saved_model.save(module, str(partial), signatures=functions)
            copy_learnt(self._saved.learnt, partial / "assets.extra")
            partial.rename(folder)
