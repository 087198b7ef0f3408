"""A checkpoint's weights as float32 variables on one device, and the model's tensors computed from them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mgpu.compat.tensorflow import discarded_graph
from mgpu.layers.recurrence import Tensors
from mgpu.layers.tracing import Options, bound, times, tracing
from mgpu.model import NOISE, PADDING, Block, Link, Lookup, Loss, Task
from mgpu.run.checkpoints import WEIGHTS, tensor_path
from mgpu.run.tensor_files import TensorFile

LOSS, LOGITS = "<loss>", "logits"
"""Names in `Values`: the summed loss of any chain, and the logits of one that ends in a `Loss`.

The first has brackets because a block may well call its own costs `loss`."""


class Values(dict[str, tf.Tensor]):
    """The tensors of a chain by name. One that was not given is computed when it is first asked for."""

    def __init__(self, chain: list[Link], given: dict[str, tf.Tensor], states: dict[str, Tensors]) -> None:
        super().__init__(given)
        self._writers, self._last = {name: link for link in chain for name in link.writes}, chain[-1]
        self.states = dict(states)
        """Where each block that carries state starts and, once it has run, ends. By default from zero."""

    def __missing__(self, name: str) -> tf.Tensor:
        match self._writers.get(name, self._last):
            case _ if name == NOISE:  # Only dropout would read it.
                self[name] = tf.zeros([1], tf.int64)
            case Block() as block:
                self._run(block)
            case Lookup(table=table, ids=field):
                ids = tf.cast(self[field], tf.int32)
                inside = tf.clip_by_value(ids, 0, table.size - 1)
                self[name] = tf.where((ids == inside)[..., None], tf.gather(table.rows.value, inside), 0.0)
            case Loss(layer=layer, hidden=hidden) if name == LOGITS:
                self[name] = times(self[hidden], layer.table.rows.value, transposed=True) + layer.bias.value
            case Loss() as loss if name == LOSS:
                self[name] = self._cross_entropy(loss)
            case total if name == LOSS:
                self[name] = tf.reduce_sum(self[total.reads[0]])
            case _:
                raise KeyError(name)
        return self[name]

    def _cross_entropy(self, loss: Loss) -> tf.Tensor:
        layer, targets = loss.layer, tf.cast(tf.reshape(self[loss.targets], [-1]), tf.int32)
        hidden = tf.reshape(self[loss.hidden], [-1, layer.table.width])
        _, statistics = layer.score(hidden, layer.table.rows.value, layer.bias.value, targets)
        normaliser, expected = tf.unstack(statistics)
        losses = normaliser - expected
        if loss.scales:
            losses *= tf.cast(tf.reshape(self[loss.scales], [-1]), tf.float32)
        return tf.reduce_sum(tf.where(targets == PADDING, 0.0, losses))

    def _run(self, block: Block) -> None:
        # Keras keeps a mask as an attribute of its tensor. Training passes none between blocks, so drop it.
        inputs = [tf.identity(self[name]) for name in block.reads]
        if block.carries_state:
            inputs += self.states.get(block.name) or block.layer.initial_state(tf.shape(inputs[0])[1])
        outputs = tf.nest.flatten(block.layer(*inputs, training=False))
        self.update(zip(block.writes, outputs, strict=False))
        if block.carries_state:
            self.states[block.name] = outputs[len(block.writes) :]


class Trained:
    """A task's layers with a checkpoint's weights, from which a generator builds its functions."""

    def __init__(self, task: Task, folder: Path, checkpoint: Path) -> None:
        keras.config.set_dtype_policy("float32")
        with bound([], []):
            self.chain = list(task.network(folder).chain)
        self.layers = {link.name: link.layer for link in self.chain if isinstance(link, Block)}
        self.carrying = [link.layer for link in self.chain if isinstance(link, Block) and link.carries_state]
        self._file = TensorFile(tensor_path(checkpoint, WEIGHTS))
        self._weights()
        self.variables: dict[str, tf.Variable] = {}
        for path, shape in self._file.shapes.items():
            values = np.empty(shape, np.float32)
            self._file.read(path, 0, values.ravel())
            self.variables[path] = tf.Variable(values, trainable=False, name=path)

    def _weights(self) -> dict[str, keras.Variable]:
        """The weights that the layers have made so far, by path. The checkpoint must have each of them."""
        weights = {weight.path: weight for link in self.chain for weight in link.weights}
        self._file.require({path: tuple(weight.shape) for path, weight in weights.items()})
        return weights

    def values(self, given: dict[str, tf.Tensor], states: dict[str, Tensors] | None = None) -> Values:
        """The chain's tensors, for use inside a `function`."""
        return Values(self.chain, given, states or {})

    def function(self, body: Callable[..., Any], **specs: Any) -> Callable[..., Any]:
        """`body` as a TensorFlow function of tensors like `specs`, in which layers have their weights."""

        def traced(*arguments: Any) -> Any:
            # Plain operations run wherever TensorFlow does, and on any shape without compiling.
            with tracing(Options(training=False, fuse=False)):
                if len(self._weights()) < len(self.variables):
                    # Keras's own layers make their weights when they are first called.
                    with discarded_graph(), bound([], []):
                        body(*arguments)
                weights = self._weights()
                with bound([*weights.values()], [self.variables[path].read_value() for path in weights]):
                    return body(*arguments)

        signature = [
            tf.TensorSpec.from_spec(spec, name) if isinstance(spec, tf.TensorSpec) else spec
            for name, spec in specs.items()
        ]
        return tf.function(traced, signature, autograph=False)


def unfold(count: Any, body: Callable[[tf.Tensor, Any], tuple[tf.Tensor, Any]], state: Any) -> tf.Tensor:
    """The ids that `body(time, state)` gives with its next state, for `count` times, stacked."""

    def step(time: tf.Tensor, ids: tf.TensorArray, state: Any) -> Any:
        chosen, following = body(time, state)
        following = tf.nest.map_structure(lambda x, like: tf.ensure_shape(x, like.shape), following, state)
        return time + 1, ids.write(time, chosen), following

    start = (0, tf.TensorArray(tf.int32, count), state)
    return tf.while_loop(lambda time, *_: time < count, step, start, parallel_iterations=1)[1].stack()
