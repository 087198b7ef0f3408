"""Cutting a compiled Keras model into a chain for the engine.

Rank 0 computes what the batch alone decides: ids from text, masks, and each token's weight in the loss.
Large tables become lookups and a sharded loss. The steps between them are grouped into blocks.
"""

import functools
import math
from collections import Counter
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf
from keras.layers import Activation, Dense, Embedding, TimeDistributed

from mgpu.engine.cut import Tensors, trace
from mgpu.engine.layout import Plan
from mgpu.layers.tracing import Options, bound, tracing
from mgpu.model import NOISE, Block, Link, Lookup, Loss, Total
from mgpu.script import losses
from mgpu.script.calls import seeds
from mgpu.script.graphs import Program, SentTrace, Unsplittable, per_example, traced
from mgpu.script.links import SHARES, Classes, KerasChain, Rows, Segment, SentSegment, Sum, Weight
from mgpu.script.outline import Outline, Step, Values, mask_name

LARGE_TABLE = 1000
"""Rows or classes from which a table is sharded."""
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
        self.clips = False
        """Keras would clip the probabilities that the sharded loss leaves as they are."""
        self._weights: dict[int, Weight] = {}
        self._tables: dict[int, Rows] = {}
        self._links: list[Link] = []
        self._users = Counter(
            id(v) for layer in {s.layer for s in outline.steps} for v in getattr(layer, "weights", [])
        )
        self._fields = {
            name for name, x in self._values.items() if outline.given(x) and not self._made_later(name)
        }
        steps = [step for step in outline.steps if not self._fields.issuperset(step.writes)]
        with outline.graph.as_default():
            self._lookups = {step.writes[0]: self._lookup(step) for step in steps if self._is_table(step)}
            steps = [step for step in steps if step.writes[0] not in self._lookups]
            self.loss = self._sharded_loss(steps)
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

    def _is_plain(self, layer: keras.Layer) -> bool:
        alone = all(self._users[id(v)] == 1 and v.trainable and not v.regularizer for v in layer.weights)
        usual = not layer.lora_enabled and not layer.quantization_mode and layer.compute_dtype == self.dtype
        return alone and usual

    def _is_table(self, step: Step) -> bool:
        layer = step.layer
        if type(layer) is not Embedding or layer.input_dim < LARGE_TABLE or not self._is_plain(layer):
            return False
        uses = [other for other in self.outline.steps if other.layer is layer]
        return all(self._fields.issuperset(use.reads.values()) for use in uses)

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
        ids = tf.where(ids < 0, ids + layer.input_dim, ids)
        self._field(f"{name} ids", tf.where(ids < 0, layer.input_dim, ids))
        self.limits[f"{name} ids"] = layer.input_dim, layer.name
        return Lookup(name, self._table(layer.name, layer.embeddings, False), f"{name} ids")

    def _sharded_loss(self, steps: list[Step]) -> Loss | None:
        """For a large final Dense under sparse cross-entropy. Takes its steps off the list."""
        outline, softmax = self.outline, keras.activations.softmax
        options = outline.terms[0].sparse if len(outline.terms) == len(outline.outputs) == 1 else None
        if options is None or not steps or not losses.only_accuracy(self._model):
            return None
        last = steps[-1].layer
        apart = getattr(last, "activation", None) is softmax if type(last) is Activation else False
        apart |= (
            type(last) is keras.layers.Softmax
            and last.axis == -1
            and mask_name(steps[-1].writes[0]) not in self._values
        )
        step = steps[-2] if apart and len(steps) > 1 else steps[-1]
        dense = step.layer.layer if type(step.layer) is TimeDistributed else step.layer
        if type(dense) is not Dense or dense.units < LARGE_TABLE or not self._is_plain(dense):
            return None
        (hidden,), term = step.reads.values(), outline.terms[0]
        activations = [softmax] * apart + [dense.activation] * (
            dense.activation is not keras.activations.linear
        )
        wanted = [] if options.get("from_logits") else [softmax]
        mask = self._values.get(mask_name(outline.outputs[0]))
        if (
            activations != wanted
            or sum(other.layer is step.layer for other in outline.steps) > 1
            or (apart and [*steps[-1].reads.values()] != step.writes)
            or hidden in self._fields
            or not (mask is None or outline.given(mask))
        ):
            return None
        self.clips = bool(wanted) and (
            term.prediction.op.type != "Softmax" or term.prediction.dtype != tf.float32
        )
        del steps[steps.index(step) :]
        targets, scales = term.tokens()
        self._field(TARGETS, targets)
        self._field(OUTPUT_MASK, mask)
        self._field(SCALES, scales * (self._model._compile_loss._flat_losses[0].loss_weights or 1))
        self.limits[TARGETS] = dense.units, dense.name
        table = self._table(f"{dense.name}_kernel", dense.kernel, True)
        with tf.init_scope():
            layer = Classes(dense.name, table, options.get("label_smoothing", 0.0))
        if dense.use_bias:
            self.held[layer.bias.path] = dense.bias, False
        return Loss(layer, hidden, TARGETS, "tokens", scales=SCALES)

    def _passes(self, name: str) -> bool:
        """Whether a block can hand this tensor to another."""
        mask = mask_name(name)
        return _floating(self._values[name]) and (mask in self._fields or mask not in self._values)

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
        outline, layers = (
            self.outline,
            [step.layer for step in steps] if self.outline.steps else [self._model],
        )
        layers = [layer for layer in dict.fromkeys(layers) if isinstance(layer, keras.Layer)]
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
        reads += [mask_name(x) for x in reads if mask_name(x) in self._fields]

        def work(values: Values) -> Tensors:
            share, *_ = tf.unstack(values[SHARES][0])
            penalty = share * sum(
                tf.reduce_sum(tf.cast(v.regularizer(v.value), tf.float32)) for v in penalised
            )
            if writes is None:
                return self._finish(values, outline.predictions(values, steps), penalty)
            outline.run(values, steps)
            return [*(tf.identity(values[x]) for x in writes), *[penalty] * bool(penalised)]

        states = {id(v): v for layer in layers or [keras.Layer()] for v in seeds(layer)}.values()
        held = [(self._weight(v), v) for v in variables]
        segment = Segment(name, (*reads, SHARES, NOISE), held, list(states), frozen, work)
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
        rows, tally = (
            self.outline.data[0].shape[0],
            sum(math.prod(v.shape) for v in losses.metric_variables(self._model)),
        )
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

    def sent(self, plan: Plan) -> KerasChain:
        """The chain with graphs in place of the script's layers."""
        chain, fuse = self.chain, plan.xla == "kernels"
        sparse, dense = {lookup.table.rows.path for lookup in self._lookups.values()}, set[str]()

        def graph(block: Block) -> SentTrace | Program:
            if self.outline.training:
                traced_block = trace(chain, block, plan.recompute[block.name], fuse)
                for weight, d in zip(block.weights, traced_block.d_weights, strict=True):
                    if d is not None:  # This is how TensorFlow makes a sparse gradient dense.
                        listed = d.op.type == "UnsortedSegmentSum" and per_example(d.op.inputs[1])
                        (sparse if listed else dense).add(weight.path)
                return SentTrace(traced_block)

            def infer(*flat: tf.Tensor) -> Tensors:
                with tracing(Options(training=False, fuse=fuse)), bound(block.weights, list(flat[:count])):
                    return block.layer(*flat[count:], training=False)

            count = len(block.weights)
            weights = [tf.TensorSpec(w.shape, chain.storage_dtype(w)) for w in block.weights]
            return Program(*traced(infer, weights + chain.input_specs(block))).pure()

        def send(link: Link) -> Link:
            if not isinstance(link, Block):
                return link
            return replace(link, layer=SentSegment(link.name, link.weights, graph(link)))

        links = [*map(send, chain.links)]
        return replace(chain, links=links, sparse=sparse - dense)
