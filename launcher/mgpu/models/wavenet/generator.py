"""Generating sound a sample at a time. Each block keeps its last inputs, so a sample costs one step of it."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.data import audio
from mgpu.engine.feed import noise_keys
from mgpu.files import new_file
from mgpu.inference.trained import LOGITS, Trained, Values, unfold
from mgpu.layers.noise import at_time, draw
from mgpu.model import PADDING, Generator
from mgpu.models.wavenet.network import Residual
from mgpu.models.wavenet.settings import Data, Generation, Model
from mgpu.models.wavenet.waves import quantise, restore


class Synthesiser(Generator):
    """Continues a recording, or silence, and writes wav files."""

    def __init__(self, model: Model, data: Data, trained: Trained) -> None:
        self._model, self._data, self._trained = model, data, trained
        self.functions = {
            "extend": trained.function(
                self._extend,
                samples=tf.TensorSpec([None, None], tf.int32),
                count=tf.TensorSpec([], tf.int32),
                temperature=tf.TensorSpec([]),
                keys=tf.TensorSpec([None], tf.int64),
            )
        }

    def _extend(
        self, samples: tf.Tensor, count: tf.Tensor, temperature: tf.Tensor, keys: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """`count` samples that follow the given [time, rows]. `keys` seed each row."""
        layers, dilations = self._trained.layers, self._model.dilations
        entry, blocks = layers["entry"], [layer for layer in layers.values() if isinstance(layer, Residual)]
        given, rows = tf.unstack(tf.shape(samples))
        rings = [0, *itertools.accumulate(dilations)]  # Where each block's inputs lie in the one cache.

        def step(time: tf.Tensor, state: Any) -> Any:
            before, now, cache = state
            places = rings[:-1] + time % dilations
            outputs = [entry.mix(tf.concat([entry.encode(before), entry.encode(now)], -1))[None]]
            inputs = []
            for block, past in zip(blocks, tf.split(tf.gather(cache, places), len(blocks)), strict=True):
                x, *skips = outputs
                inputs.append(x)
                outputs = block.mix(tf.concat([past, x], -1), x, skips[0] if skips else None)
            logits = self._trained.values({"hidden": layers["head"](*outputs)})[LOGITS][0]
            drawn = draw(at_time(keys, time), logits, temperature)
            following = tf.where(time + 1 < given, samples[tf.minimum(time + 1, given - 1)], drawn)
            cache = tf.tensor_scatter_nd_update(cache, places[:, None], tf.concat(inputs, 0))
            return following, (now, following, cache)

        start = (tf.fill([rows], PADDING), samples[0], tf.zeros([rings[-1], rows, self._model.nb_filters]))
        return {"samples": unfold(given - 1 + count, step, start)[given - 1 :]}

    def measures(self, values: Values) -> dict[str, tuple[Any, Any]]:
        errors = tf.cast(tf.argmax(values[LOGITS], -1, tf.int32) - values["target"], tf.float32)
        return {
            "accuracy": (tf.math.count_nonzero(errors == 0), tf.size(errors)),
            "mean_squared_error": (tf.reduce_sum(errors * errors), tf.size(errors)),
        }

    def generate(self, inputs: Sequence[Path], options: Generation) -> Iterator[str]:
        rate, coding = self._data.desired_sample_rate, (self._model.nb_output_bins, self._data.use_ulaw)
        reach, rows = self._model.receptive_field + 1, np.arange(options.num_outputs)
        for number, sound in enumerate([audio.read(path, rate) for path in inputs] or [np.zeros(reach)]):
            start = np.tile(quantise(sound[-reach:], *coding).astype(np.int32)[:, None], len(rows))
            count, keys = max(round(options.seconds * rate), 1), noise_keys(rows, options.seed, number)
            for ids in self.functions["extend"](start, count, options.temperature, keys)["samples"].numpy().T:
                with new_file(options.output_dir / "wavenet.wav") as path:
                    audio.write(path, restore(ids, *coding), rate)
                yield f"{path}\n"
