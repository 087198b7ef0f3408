"""Cutting a compiled Keras model into a chain for the engine.

Rank 0 computes what the batch alone decides: ids from text, masks, and each token's weight in the loss.
Large tables become lookups and a sharded loss. The steps between them are grouped into blocks.
"""

import functools
import math
from typing import Any

import keras
import tensorflow as tf

from mgpu.engine.backward_split import Tensors
from mgpu.model import NOISE, Block, Link, Lookup, Loss, Total
from mgpu.script import losses, tables
from mgpu.script.calls import seeds
from mgpu.script.graphs import Program, Unsplittable
from mgpu.script.links import SHARES, Classes, KerasChain, Rows, Segment, Sum, Weight
from mgpu.script.outline import Outline, Step, Values

_BLOCKS = 12
"""About how many the steps are grouped into. More would balance stages better, and cost more calls."""
TARGETS, SCALES, OUTPUT_MASK = "targets", "scales", "output mask"
_COSTS, _TALLY = "costs", "tally"


def _floating(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and x.dtype.is_floating


class Division:
    def __init__(self, outline: Outline) -> None:
        self.outline, self._model, self._values = outline, outline.model, dict(outline.values)
        self.dtype = tf.as_dtype(self._model.compute_dtype)
        self.held: dict[str, tuple[keras.Variable, bool]] = {}
        """By the engine's name: the script's variable, and whether the engine holds its transpose."""
        self.limits: dict[str, tuple[int, str]] = {}
        """Of each field of ids: the size of its table, and the layer's name."""
        self.counts: list[str | None] = []
        """For each loss: the field with its divisor's part in each row."""
        self._weights: dict[int, Weight] = {}
        self._tables: dict[int, Rows] = {}
        self._links: list[Link] = []
        self._fields = {
            name for name, x in self._values.items() if outline.given(x) and not self._made_later(name)
        }
        steps = [step for step in outline.steps if not self._fields.issuperset(step.writes)]
        looking = [step for step in steps if tables.is_lookup(outline, step, self._fields)]
        self.projection = tables.projection(outline, self._fields)
        taken = {*looking, *(self.projection.steps if self.projection else ())}
        steps = [step for step in steps if step not in taken]
        with outline.graph.as_default():
            self._lookups = {step.writes[0]: self._lookup(step) for step in looking}
            self.loss = self._sharded_loss(self.projection) if self.projection else None
            if not self.loss:
                rows = tf.shape(outline.data[0])[0]
                self.counts = [self._field(f"count {i}", t.counts(rows)) for i, t in enumerate(outline.terms)]
        self._divide(steps)
        self.chain = self._chain()

    @property
    def sharded(self) -> bool:
        return bool(self._tables)

    @functools.cached_property
    def trained(self) -> list[str]:
        return [path for path, (variable, _) in self.held.items() if variable.trainable]

    def _made_later(self, name: str) -> bool:
        """Arithmetic on the batch is left to the devices, even if it has no weights."""
        step = next((step for step in self.outline.steps if name in step.writes), None)
        return step is not None and all(_floating(self._values[x]) for x in (name, *step.reads.values()))

    def _field(self, name: str, x: tf.Tensor | None) -> str | None:
        if x is None:
            return None
        self._values[name] = x
        self._fields.add(name)
        return name

    def _table(self, name: str, variable: keras.Variable, transposed: bool) -> Rows:
        if id(variable) not in self._tables:
            size, width = variable.shape[::-1] if transposed else variable.shape
            with tf.init_scope():
                self._tables[id(variable)] = table = Rows(name, size, width)
            self.held[table.rows.path] = variable, transposed
        return self._tables[id(variable)]

    def _lookup(self, step: Step) -> Lookup:
        layer, name = step.layer, step.writes[0]
        ids = tf.cast(self._values[next(iter(step.reads.values()))], tf.int32)
        from_the_end = (ids < 0) & (ids >= -layer.input_dim)
        self._field(f"{name} ids", tf.where(from_the_end, ids + layer.input_dim, ids))
        self.limits[f"{name} ids"] = layer.input_dim, layer.name
        return Lookup(name, self._table(layer.name, layer.embeddings, False), f"{name} ids")

    def _sharded_loss(self, found: tables.Projection) -> Loss:
        dense, (targets, scales) = found.dense, self.outline.terms[0].tokens()
        weight = self._model._compile_loss._flat_losses[0].loss_weights
        self._field(TARGETS, targets)
        self._field(OUTPUT_MASK, found.mask)
        self._field(SCALES, scales if weight is None else scales * weight)
        self.limits[TARGETS] = dense.units, dense.name
        table = self._table(f"{dense.name}_kernel", dense.kernel, transposed=True)
        with tf.init_scope():
            layer = Classes(dense.name, table, found.smoothing)
        if dense.use_bias:
            self.held[layer.bias.path] = dense.bias, False
        return Loss(layer, found.hidden, TARGETS, "tokens", scales=SCALES)

    def _passes(self, name: str) -> bool:
        """Whether a block can hand this tensor to another."""
        return _floating(self._values[name]) and self.outline.masks_on(name) <= self._fields

    def _divide(self, steps: list[Step]) -> None:
        def size(x: Any) -> int:
            return math.prod(n or 32 for n in x.shape or ())

        ends = [self.loss.hidden] if self.loss else [*self.outline.outputs, *self.outline.labels]
        costs = [sum(map(size, [*step.weights, *step.node.outputs])) for step in steps]
        start = 0
        for index, step in enumerate(steps):
            later = {*ends, *(name for other in steps[index:] for name in other.reads.values())}
            live = [name for other in steps[start:index] for name in other.writes if name in later]
            due = step.weights and index > start and _BLOCKS * sum(costs[start:index]) >= sum(costs)
            if due and all(self._passes(name) and name not in ends for name in live):
                self._block(steps[start:index], live)
                start = index
        if not self.loss:
            self._block(steps[start:], None)
        elif steps:
            self._block(steps[start:], ends)
        if self.loss:
            self._take_lookups(ends)
            self._links.append(self.loss)

    def _take_lookups(self, names: Any) -> None:
        for name in names:
            if name in self._lookups and self._lookups[name] not in self._links:
                self._links.append(self._lookups[name])

    def _weight(self, variable: keras.Variable) -> Weight:
        if id(variable) not in self._weights:
            if variable.dtype != "float32":
                raise Unsplittable(f"{variable.path} is of type {variable.dtype}")
            owner = next(
                p for p in reversed(self._model._flatten_layers()) if any(v is variable for v in p.weights)
            )
            path = variable.path + "'" * sum(v.path == variable.path for v, _ in self.held.values())
            narrow = variable._autocast and owner.compute_dtype == self.dtype and not variable.regularizer
            self._weights[id(variable)] = Weight(
                path, tuple(variable.shape) or (1,), variable.trainable, narrow
            )
            self.held[path] = variable, False
        return self._weights[id(variable)]

    def _block(self, steps: list[Step], writes: list[str] | None) -> None:
        """Without `writes` it is the last one, and includes the losses and metrics."""
        outline = self.outline
        called = dict.fromkeys(step.layer for step in steps) if outline.steps else [self._model]
        layers = [layer for layer in called if isinstance(layer, keras.Layer)]
        variables = {id(v): v for layer in layers for v in layer.weights}.values()
        penalised = [v for v in variables if v.regularizer and v.trainable and id(v) not in self._weights]
        name = next((layer.name for layer in layers if layer.weights), "loss")
        name += "'" * sum(
            link.name.rstrip("'") == name for link in (*self._links, *filter(None, [self.loss]))
        )
        needed = [x for step in steps for x in step.reads.values()]
        needed += [*outline.outputs, *outline.labels] * (writes is None)
        inside = {x for step in steps for x in step.writes}
        reads = [x for x in dict.fromkeys(needed) if x not in inside]
        self._take_lookups(reads)
        frozen = {x for x in reads if x not in self._fields and not outline.trained(x)}
        readers = [*steps, None] if writes is None else steps
        masks = {mask for reader in readers for mask in outline.masks[reader].values()}
        reads += sorted(self._fields.intersection(masks).difference(reads, inside))

        def work(values: Values) -> Tensors:
            share, *_ = tf.unstack(values[SHARES][0])
            penalty = share * sum(
                tf.reduce_sum(tf.cast(v.regularizer(v.value), tf.float32)) for v in penalised
            )
            if writes is None:
                return self._finish(values, outline.predictions(values, steps), penalty)
            outline.run(values, steps)
            return [*(tf.identity(values[x]) for x in writes), *[penalty] * bool(penalised)]

        held = [(self._weight(v), v) for v in variables]
        segment = Segment(name, (*reads, SHARES, NOISE), held, seeds(*layers), frozen, work)
        sums = [_COSTS, _TALLY] if writes is None else [f"{name} penalty"] * bool(penalised)
        self._links.append(Block(segment, segment.reads, (*(writes or []), *sums)))
        if sums:
            self._links.append(
                Sum(sums[0], "examples", Total.name if writes is None else sums[0], tuple(sums[1:]))
            )

    def _finish(self, values: Values, predictions: Any, penalty: tf.Tensor) -> Tensors:
        _, present, *factors = tf.unstack(values[SHARES][0])
        truth, parts = self.outline.truth(values), list[tf.Tensor]()

        def part(term: losses.Term) -> tf.Tensor:
            parts.append(factors[len(parts)] * term.loss(term.truth, term.prediction, term.sample_weight))
            return parts[-1]

        costs = losses.total_loss(self._model, *truth, predictions, part) + penalty
        changes = [
            present * tf.reshape(x, [-1]) for x in losses.metric_changes(self._model, *truth, predictions)
        ]
        return [costs, tf.stop_gradient(tf.concat([tf.stack(parts), *changes], 0))]

    def _chain(self) -> KerasChain:
        scored = [name for name in (SCALES, OUTPUT_MASK) if name in self._fields]
        read = [x for link in self._links for x in link.reads if x in self._fields]
        self.fields = [*dict.fromkeys([*read, *self.limits, *filter(None, self.counts), *scored])]
        if not all(self.outline.independent(self._values[name]) for name in self.fields):
            raise Unsplittable("the mask on its output depends on its weights")
        if any(self._values[name].dtype == tf.string for name in self.fields):
            raise Unsplittable("it reads text inside a layer that has weights")
        rows = self.outline.data[0].shape[0]
        tally = sum(math.prod(v.shape) for v in losses.metric_variables(self._model))
        specs = {
            NOISE: tf.TensorSpec([rows], tf.int64),
            SHARES: tf.TensorSpec([rows, 2 + len(self.counts)]),
            _TALLY: tf.TensorSpec([len(self.counts) + tally]),
        }
        for name in {*self.fields, *(x for link in self._links for x in link.writes)} - {_TALLY}:
            x = self._values.get(name)
            specs[name] = tf.TensorSpec([]) if x is None else tf.TensorSpec(x.shape, x.dtype)
        return KerasChain(self._links, specs, {*self.fields, NOISE, SHARES}, self.dtype)

    @functools.cached_property
    def prepare(self) -> Any:
        """A function from the leaves of a batch to its `fields`."""
        outputs = [self._values[name] for name in self.fields]
        return Program(self.outline.graph, self.outline.data, outputs).function()
