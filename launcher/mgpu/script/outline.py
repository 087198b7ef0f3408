"""A model's forward pass as steps between named tensors, and what one trace shows of those tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.models import functional
from keras.src.models.functional import Functional, unpack_singleton

from mgpu.engine.backward_split import descendants
from mgpu.script.batch_axis.facts import PerRow, is_fixed
from mgpu.script.batch_axis.follow import Follower
from mgpu.script.graphs import Program, Unsplittable, leaves, like, traced
from mgpu.script.losses import Term, terms

Values = dict[str, Any]
Widths = dict[str, list[int]]
"""Shapes without the rows, of tensors for which TensorFlow cannot know them, such as a text's ids."""


@dataclass(frozen=True, eq=False)
class Step:
    """One node of a Functional model."""

    node: Any
    reads: dict[int, str]
    """By the id of Keras's own tensor."""
    writes: list[str]

    @property
    def layer(self) -> Any:
        """A layer, or one of `keras.ops`."""
        return self.node.operation

    @property
    def weights(self) -> list[keras.Variable]:
        return getattr(self.layer, "weights", [])

    def run(self, values: Values, training: bool) -> None:
        args, kwargs = self.node.arguments.fill_in({key: values[name] for key, name in self.reads.items()})
        call = self.layer
        if hasattr(functional, "operation_fn"):  # Before 3.16, Keras overrides the node's own `training`.
            call = functional.operation_fn(self.layer, training=training)
        values.update(zip(self.writes, keras.tree.flatten(call(*args, **kwargs)), strict=True))


class _Caller(keras.Layer):
    """Layers learn whether they are training from the layer that calls them."""

    def call(self, _: tf.Tensor, work: Any, training: bool | None = None) -> tf.Tensor:
        work()
        return _


def as_one_call(work: Any, training: bool) -> None:
    caller = _Caller(name="model", dtype="float32", autocast=False)
    caller.built = True
    caller(tf.zeros([]), work=work, training=training)


class Outline:
    """A model that is not a graph of layers has no steps: `predictions` calls it whole."""

    def __init__(
        self,
        model: keras.Model,
        data: Any,
        specs: Sequence[tf.TensorSpec],
        training: bool,
        widths: Widths | None = None,
    ) -> None:
        self.widths, self._rows = widths or {}, specs[0].shape[0]
        self.model, self.training = model, training
        self._template = keras.utils.unpack_x_y_sample_weight(like(data, map(tf.TensorSpec.from_spec, specs)))
        plain = type(model).call is keras.Sequential.call
        graph = model._functional if plain else model if type(model).call is Functional.call else None
        self._graph: Any = graph
        self.steps: list[Step] = []
        self.inputs = [f"x{i}" for i, _ in enumerate(graph.inputs if graph else leaves(self._template[0]))]
        self.labels = [f"y{i}" for i, _ in enumerate(leaves(self._template[1:]))]
        self.outputs = self._read_graph() if graph else self.inputs
        """What `predictions` reads."""
        self.values: Values = {}
        self.masks: dict[Step | None, dict[str, str | None]] = {}
        """For each step, and under None for the losses: the name of the mask on each tensor that it reads.

        A tensor's mask can change between its readers. Attention, for one, deletes those of its inputs.
        """
        self._modes: dict[Step, bool | None] = {}
        self.terms: list[Term] = []
        self.graph, self.data, _ = traced(lambda *flat: self._trace(like(data, flat)), specs)
        self._follower = Follower(self.data, [PerRow()] * len(self.data))
        handles = {id(outer): inner.op for outer, inner in self.graph.captures}
        used = [(v, handles[id(v.handle)]) for v in self.graph.variables if id(v.handle) in handles]
        trainable = {id(v._value) for v in model.trainable_weights}
        self._learnt = descendants(self.graph, {op for _, op in used})
        self._trained = descendants(self.graph, {op for v, op in used if id(v) in trainable})

    @classmethod
    def static(cls, model: keras.Model, data: Any) -> Self:
        """For training, with every tensor at the shape that it has for this batch."""
        specs = [*map(tf.TensorSpec.from_tensor, leaves(data))]
        outline = cls(model, data, specs, True)
        vague = {
            n: x for n, x in outline.values.items() if outline.given(x) and not x.shape.is_fully_defined()
        }
        if not vague:
            return outline
        found = Program(outline.graph, outline.data, [*vague.values()]).function()(*leaves(data))
        return cls(
            model, data, specs, True, {n: x.shape[1:].as_list() for n, x in zip(vague, found, strict=True)}
        )

    def _read_graph(self) -> list[str]:
        names = {id(x): name for x, name in zip(self._graph.inputs, self.inputs, strict=True)}
        for _, nodes in sorted(self._graph._nodes_by_depth.items(), reverse=True):
            for node in (node for node in nodes if node.operation and not node.is_input):
                reads = {id(x): names[id(x)] for x in node.input_tensors}
                first = f"{node.operation.name}:{len(self.steps)}"
                writes = [first, *(f"{first}.{i}" for i in range(1, len(node.outputs)))]
                names |= zip(map(id, node.outputs), writes, strict=True)
                self.steps.append(Step(node, reads, writes))
        return [names[id(x)] for x in self._graph.outputs]

    def _trace(self, data: Any) -> None:
        x, *labels = keras.utils.unpack_x_y_sample_weight(data)
        values = self.values
        values.update(
            zip(self.inputs, self._graph._standardize_inputs(x) if self._graph else leaves(x), strict=True)
        )
        values.update(zip(self.labels, leaves(labels), strict=True))
        predictions = self.predictions(values, self.steps)
        self.terms = terms(self.model, *self.truth(values), predictions)

    def _note_mask(self, name: str) -> str | None:
        mask = get_keras_mask(self.values[name])
        if mask is None:
            return None
        unused = f"{name} mask {len(self.masks)}"
        key = next((key for key, x in self.values.items() if x is mask), unused)
        self.values[key] = mask
        return key

    def _settle_masks(self, values: Values, reader: Step | None, names: Iterable[str]) -> None:
        """The first, whole trace notes the masks that a reader finds. Traces of parts put them back."""
        if values is self.values:
            self.masks[reader] = {name: self._note_mask(name) for name in names}
            return
        for name, mask in self.masks[reader].items():
            if mask is None or mask in values:
                set_keras_mask(values[name], values[mask] if mask else None)
            elif get_keras_mask(values[name]) is None:
                raise Unsplittable(f"the mask on {name} depends on its weights")

    def _settle_mode(self, step: Step) -> None:
        """Keras lets the `training` that one layer is given hold for those after it, even in later blocks."""
        context = global_state.get_global_attribute("current_call_ctx")
        context.set_value("training", self._modes.setdefault(step, context.get_value("training")))

    def masks_on(self, name: str) -> set[str]:
        return {mask for found in self.masks.values() if (mask := found.get(name))}

    def run(self, values: Values, steps: Sequence[Step]) -> None:
        def work() -> None:
            for step in steps:
                self._settle_masks(values, step, step.reads.values())
                self._settle_mode(step)
                step.run(values, self.training)
                for name in self.widths.keys() & step.writes:
                    values[name].set_shape([self._rows, *self.widths[name]])

        as_one_call(work, self.training)

    def predictions(self, values: Values, steps: Sequence[Step]) -> Any:
        """Runs the last steps."""
        self.run(values, steps)
        self._settle_masks(values, None, self.outputs)
        outputs = [values[name] for name in self.outputs]
        if self._graph:
            return unpack_singleton(keras.tree.pack_sequence_as(self._graph._outputs_struct, outputs))
        mode = {"training": self.training} if self.model._call_has_training_arg else {}
        return self.model(like(self._template[0], outputs), **mode)

    def truth(self, values: Values) -> tuple[Any, Any]:
        """The targets and sample weights."""
        return like(self._template[1:], (values[name] for name in self.labels))

    def given(self, x: Any) -> bool:
        """Whether the batch alone decides this tensor, and it has the batch's rows."""
        return (
            tf.is_tensor(x)
            and self.independent(x)
            and bool(x.shape.rank)
            and x.shape[0] in (None, self._rows)
            and not self._lacks_rows(x)
        )

    def _lacks_rows(self, x: tf.Tensor) -> bool:
        """Another axis of unknown length may come first, as in a range of positions."""
        if self._rows is not None:
            return False
        fact = self._follower.fact(x)
        return fact.axis > 0 if isinstance(fact, PerRow) else is_fixed(fact)

    def independent(self, x: tf.Tensor) -> bool:
        return x.op not in self._learnt

    def trained(self, name: str) -> bool:
        return self.values[name].op in self._trained
