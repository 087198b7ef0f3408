"""What `mgpu evaluate`, `generate` and `export` do with a saved run."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import tensorflow as tf

from mgpu.data.order import fixed_batches
from mgpu.data.prepared import copy_learnt
from mgpu.engine.chain import field_specs
from mgpu.engine.feed import collate, noise_keys
from mgpu.errors import InputError
from mgpu.inference.trained import LOSS, Trained
from mgpu.model import Examples, Generator
from mgpu.runs import Saved

_ROWS = 32


class Session:
    def __init__(self, saved: Saved) -> None:
        self._saved, task = saved, saved.recipe.task()
        self._trained = Trained(task, saved.learnt, saved.checkpoint)
        generator = task.generator(saved.learnt, self._trained)
        if generator is None:
            raise InputError(f"The model {saved.recipe.model.name} can only be trained: it has no generator.")
        self.generator: Generator = generator

    def measure(self, examples: Examples) -> dict[str, float]:
        """The loss per token, as validation finds it, and the generator's measures."""
        train, streams, trained = self._saved.recipe.train, examples.order == "streams", self._trained

        def starts(rows: int) -> dict[str, list[tf.Tensor]]:
            return {layer.name: layer.initial_state(rows) for layer in trained.carrying if streams}

        def tally(fields: dict[str, tf.Tensor], states: Any) -> Any:
            values = trained.values(fields, states)
            return values[LOSS], self.generator.measures(values), values.states

        specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), starts(1))
        function = trained.function(tally, fields=field_specs(examples), states=specs)
        batches = fixed_batches(examples, train.batch_size if streams else _ROWS)
        states, sums, counts = starts(len(batches[0])), Counter[str](), Counter[str]()
        for indices in batches:
            rows, lengths = len(batches[0] if streams else indices), examples.lengths[indices]
            fields = collate(
                examples, indices, noise_keys(indices, train.seed, 0), 0, rows, lengths.max(axis=0)
            )
            loss, measures, ends = function(fields, states)
            states = ends if streams else states
            for name, (total, count) in {"loss": (loss, lengths[:, -1].sum()), **measures}.items():
                sums.update({name: float(total)})
                counts[name] += int(count)
        return {name: total / counts[name] for name, total in sums.items()}

    def export(self, folder: Path) -> None:
        """A SavedModel with one signature for each function. It gets its name once it is complete."""
        module, functions = tf.Module(), self.generator.functions
        module.weights = self._trained.variables
        for name, function in functions.items():
            setattr(module, name, function)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch, "model")
            tf.saved_model.save(module, str(partial), signatures=functions)
            copy_learnt(self._saved.learnt, partial / "assets.extra")
            partial.rename(folder)
