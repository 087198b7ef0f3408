"""Sampling and interpolating trios, and measuring how well given ones are reconstructed."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mgpu.engine.feed import noise_keys
from mgpu.errors import InputError
from mgpu.files import new_file
from mgpu.inference.trained import Trained, Values, unfold
from mgpu.layers.noise import at_site, at_time, draw
from mgpu.model import PADDING, Generator
from mgpu.models.musicvae.network import INSTRUMENTS, Cost, Decoder, targets
from mgpu.models.musicvae.notes import read_midi
from mgpu.models.musicvae.settings import Generation, Model
from mgpu.models.musicvae.trios import BARS, STEPS, windows, write_midi

_ROWS = 64


def _play(decoder: Decoder, bars: tf.Tensor, temperature: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    starts = decoder.starts(bars)

    def step(time: tf.Tensor, carried: Any) -> Any:
        previous, states = carried
        bar = time // STEPS
        states = tf.nest.map_structure(
            lambda new, old: tf.where(time % STEPS == 0, new[bar], old), starts, states
        )
        logits, states = decoder.logits(previous[None], bars[bar], states)
        token = draw(at_time(keys, time), logits[0], temperature)
        return token, (token, states)

    first = tf.nest.map_structure(lambda x: x[0], starts)
    return unfold(BARS * STEPS, step, (tf.fill(tf.shape(keys), PADDING), first))


def _between(first: np.ndarray, last: np.ndarray, count: int) -> np.ndarray:
    """Spherical interpolation. Written with sinc, it also holds for two equal vectors."""
    angle = np.arccos(np.clip(first @ last / np.linalg.norm(first) / np.linalg.norm(last), -1, 1)) / np.pi
    shares = np.linspace(0, 1, count)[:, None]
    return sum(x * s * np.sinc(s * angle) for x, s in ((first, 1 - shares), (last, shares))) / np.sinc(angle)


def _first_window(path: Path) -> np.ndarray:
    if not len(found := windows(read_midi(path))):
        raise InputError(f"{path} has no {BARS} bars of 4/4 in which melody, bass and drums all play.")
    return found[0]


class Composer(Generator):
    """Decodes latent vectors into MIDI files."""

    def __init__(self, model: Model, trained: Trained) -> None:
        def encode(tokens: tf.Tensor) -> dict[str, tf.Tensor]:
            return {"z": trained.layers["latent"].mean.whole(trained.values({"tokens": tokens})["piece"])}

        def decode(z: tf.Tensor, temperature: tf.Tensor, keys: tf.Tensor) -> dict[str, tf.Tensor]:
            bars = trained.values({"z": z})["bars"]
            lines = [
                _play(trained.layers[name], bars, temperature, at_site(keys, name)) for name in INSTRUMENTS
            ]
            return {"tokens": tf.stack(lines, -1)}

        self._size = model.z_size
        tokens = tf.TensorSpec([BARS * STEPS, None, len(INSTRUMENTS)], tf.int32)
        z, keys = tf.TensorSpec([None, self._size]), tf.TensorSpec([None], tf.int64)
        self.functions = {
            "encode": trained.function(encode, tokens=tokens),
            "decode": trained.function(decode, z=z, temperature=tf.TensorSpec([]), keys=keys),
        }

    def measures(self, values: Values) -> dict[str, tuple[Any, Any]]:
        tokens, logits = values["tokens"], [values[name] for name in INSTRUMENTS]
        rows = tf.shape(tokens)[1]
        right = [tf.argmax(x, -1, tf.int32) == ids for x, ids in zip(logits, targets(tokens), strict=True)]
        named = {f"{name}_accuracy": x for name, x in zip(INSTRUMENTS, right, strict=True)}
        named["accuracy"] = right
        return {
            "reconstruction_loss": (tf.reduce_sum(Cost.reconstruction(tokens, logits)), rows),
            "kl_bits": (tf.reduce_sum(values["divergence"]) / math.log(2), rows),
        } | {name: (tf.math.count_nonzero(x), tf.size(x)) for name, x in named.items()}

    def generate(self, inputs: Sequence[Path], options: Generation) -> Iterator[str]:
        if len(inputs) not in (0, 2):
            raise InputError("Give two MIDI files to interpolate between, or none to sample.")
        if inputs:
            ends = np.stack([*map(_first_window, inputs)], 1).astype(np.int32)
            first, last = self.functions["encode"](ends)["z"].numpy()
            z = _between(first, last, options.num_outputs)
        else:
            z = np.random.default_rng(options.seed).normal(size=(options.num_outputs, self._size))
        for rows in np.split(np.arange(len(z)), range(_ROWS, len(z), _ROWS)):
            given = (z[rows].astype(np.float32), options.temperature, noise_keys(rows, options.seed, 0))
            for tokens in self.functions["decode"](*given)["tokens"].numpy().swapaxes(0, 1):
                with new_file(options.output_dir / "trio.mid") as path:
                    write_midi(tokens, path)
                yield f"{path}\n"
