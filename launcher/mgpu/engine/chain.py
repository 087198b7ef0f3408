"""A task's network, built without storage, with the shape of every tensor that its blocks exchange."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from mgpu.compat.keras import autocasts
from mgpu.engine.feed import collate
from mgpu.errors import InputError
from mgpu.layers.tracing import Options, bound, tracing
from mgpu.model import Block, Examples, Link, Lookup, Loss, Task, Total
from mgpu.recipe.settings import Precision

Specs = dict[str, tf.TensorSpec]


def field_specs(examples: Examples, shape: Sequence[int] | None = None) -> Specs:
    """The fields at `shape`, given as rows and then lengths. Without one, the axes that vary are unknown."""
    none, longest = np.zeros(0, np.int64), examples.lengths.max(axis=0)
    shapes = [shape] if shape else [[2, *longest], [3, *longest + 1]]
    batches = [collate(examples, none, none, 0, rows, lengths) for rows, *lengths in shapes]
    specs = {}
    for name, x in batches[0].items():
        axes = zip(*(batch[name].shape for batch in batches), strict=True)
        specs[name] = tf.TensorSpec([sizes[0] if len(set(sizes)) == 1 else None for sizes in axes], x.dtype)
    return specs


class Chain:
    """With a `shape` (rows, then lengths) all tensors have static shapes, for the planner to read."""

    results: frozenset[str] = frozenset()
    """The tensors and gradients that leave the chain."""

    def __init__(
        self, task: Task, folder: Path, precision: Precision, shape: Sequence[int] | None = None
    ) -> None:
        examples = task.examples(folder, "train")
        assert examples is not None
        self.specs = field_specs(examples, shape)
        self.rows = shape[0] if shape else None
        self.dtype = tf.as_dtype(precision)
        keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
        with bound([], []):
            network = task.network(folder)
        self.links, self.causal = list(network.chain), network.causal
        self.fields = set(self.specs)
        self.states: dict[str, list[tf.TensorSpec]] = {}
        for link in self.links:
            self._infer(link)
        self.loss = self._checked()

    def _infer(self, link: Link) -> None:
        if missing := [name for name in link.reads if name not in self.specs]:
            raise InputError(f"The block {link.name} reads {missing[0]}, which nothing before it writes.")
        if taken := [name for name in link.writes if name in self.specs]:
            raise InputError(f"The block {link.name} writes {taken[0]}, a name that is already in use.")
        if isinstance(link, Lookup):
            self.specs[link.name] = tf.TensorSpec([*self.specs[link.ids].shape, link.table.width], self.dtype)
        elif isinstance(link, Block):
            state = link.layer.initial_state(1) if link.carries_state else []
            self.states[link.name] = [tf.TensorSpec([self.rows, *x.shape[1:]], x.dtype) for x in state]

            def trace(*inputs: tf.Tensor) -> None:
                with tracing(Options(training=False)), bound([], []):
                    outputs = tf.nest.flatten(link.layer(*inputs, training=False))
                for name, x in zip(link.writes, outputs, strict=False):
                    self.specs[name] = tf.TensorSpec(x.shape, x.dtype)

            tf.compat.v1.wrap_function(trace, self.input_specs(link))
            if ruled := [w.path for w in link.weights if w.regularizer or w.constraint]:
                raise InputError(
                    f"{ruled[0]} has a regulariser or constraint, which a recipe does not apply."
                )

    def _checked(self) -> Loss | Total:
        *body, loss = self.links
        if not isinstance(loss, Loss | Total) or any(isinstance(link, Loss | Total) for link in body):
            raise InputError("A model's chain needs exactly one Loss or Total, at its end.")
        read = {name for link in self.links for name in link.reads}
        if unread := [name for link in body for name in link.writes if name not in read]:
            raise InputError(f"Nothing in the model reads {unread[0]}. Use it, or do not write it.")
        weights = {id(weight): weight.path for link in self.links for weight in link.weights}
        for names in ([link.name for link in self.links], list(weights.values())):
            if repeated := [name for name in names if names.count(name) > 1]:
                raise InputError(
                    f"The model has two parts named {repeated[0]}. Give its layers unique names."
                )
        return loss

    def input_specs(self, block: Block) -> list[tf.TensorSpec]:
        return [*(self.specs[name] for name in block.reads), *self.states[block.name]]

    def output_specs(self, block: Block) -> list[tf.TensorSpec]:
        return [*(self.specs[name] for name in block.writes), *self.states[block.name]]

    def gradient_reads(self, link: Link) -> tuple[str, ...]:
        """The gradients that the link's backward pass takes, by name."""
        return link.writes

    def gradient_writes(self, link: Link) -> tuple[str, ...]:
        return tuple(name for name in link.reads if name not in self.fields)

    def storage_dtype(self, weight: keras.Variable) -> tf.DType:
        """Matrices are held in the compute precision. Weights made with autocast=False stay float32."""
        return self.dtype if autocasts(weight) else tf.float32

    def state_dtype(self, weight: keras.Variable) -> tf.DType:
        """The type of the weight's true value, which the optimizer updates, and of the optimizer's slots."""
        return tf.float32
