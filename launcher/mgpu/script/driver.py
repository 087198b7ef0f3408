"""Rank 0's side of a script's model on the engine: it feeds the ranks and keeps Keras's objects true."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common.masking import set_keras_mask

from mgpu.engine.chain import Chain
from mgpu.engine.layout import Plan
from mgpu.model import PADDING, Fields
from mgpu.plan.report import Report
from mgpu.run.checkpoints import WEIGHTS
from mgpu.script import dealing, losses, variables
from mgpu.script.crew import Crew
from mgpu.script.division import OUTPUT_MASK, Division
from mgpu.script.graphs import Unsplittable, leaves, outline_of
from mgpu.script.outline import Outline
from mgpu.script.rule import Key, Order, Rule, state, unwrapped
from mgpu.script.sending import for_evaluation
from mgpu.script.share import Share
from mgpu.script.trial import examine_call


@dataclass(frozen=True, eq=False)
class _Route:
    """The chain for batches of one kind."""

    number: int
    division: Division
    record: Any


class Driver:
    def __init__(
        self,
        crew: Crew,
        division: Division,
        chain: Chain,
        rule: Rule,
        report: Report,
        data: Any,
        idle: set[int],
    ) -> None:
        self._crew, self._report, self._model = crew, report, division.outline.model
        self._plan, self._planned = Plan(**dict(report)), _fields(division, data)
        self._optimizer, self._steps = unwrapped(self._model.optimizer), 0
        if not self._model.optimizer.built:
            with variables.unstored(), keras.name_scope(self._optimizer.name, caller=self._optimizer):
                self._model.optimizer.build(self._model.trainable_weights)
        self._places = self._locate(division, rule)
        trained = {path: division.held[path][0] for path in division.trained}
        decayed = {
            path: self._optimizer._use_weight_decay(v) and id(v) not in idle for path, v in trained.items()
        }
        self._sources = [
            (variable, functools.partial(self._fetch, key))
            for key, (variable, _) in self._places.items()
            if key[0] in trained or not key[0]
        ]
        self._weights = [variable for variable, _ in division.held.values()]
        crew.hire(Share, chain, self._plan, rule, decayed)
        self._routes: dict[Any, _Route] = {True: _Route(0, division, self._recorder(division))}
        self._send(everything=True)

    def _locate(self, division: Division, rule: Rule) -> dict[Key, tuple[keras.Variable, bool]]:
        places = {(path, WEIGHTS): held for path, held in division.held.items()}
        paths = {id(division.held[path][0]): path for path in division.trained}
        known = self._optimizer._trainable_variables
        self._optimizer._check_variables_are_known([division.held[path][0] for path in division.trained])
        for (index, kind), variable in zip(rule.owners(len(known)), state(self._optimizer), strict=True):
            if index is None:
                places["", kind] = variable, False
            elif path := paths.get(id(known[index])):
                places[path, kind] = variable, division.held[path][1]
        return places

    def _fetch(self, key: Key) -> np.ndarray:
        variable, transposed = self._places[key]
        flat = np.empty(math.prod(variable.shape), np.float32)
        for start, values in (part for parts in self._crew.call("dump", key) for part in parts):
            flat[start : start + len(values)] = values
        return flat.reshape(variable.shape[::-1]).T if transposed else flat.reshape(variable.shape)

    def _send(self, everything: bool = False) -> None:
        for key, (variable, transposed) in self._places.items():
            if variables.was_used(variable) or everything:
                with variables.unwatched():
                    values = variable.numpy()
                self._crew.call("load", key, np.ravel(values.T if transposed else values))

    def _route(self, data: Any, specs: Sequence[tf.TensorSpec], training: bool) -> _Route:
        key = training or (outline_of(data), *specs)
        if key not in self._routes:
            examine_call(self._model, data, training).require_rows_alone(self._model)
            division = Division(Outline(self._model, data, specs, training))
            if [link.name for link in division.chain.links] != list(self._plan.stage_of):
                raise Unsplittable("it is cut differently for these batches")
            number = self._crew.call("learn", for_evaluation(division.chain, self._plan))[0]
            self._routes[key] = _Route(number, division, self._recorder(division))
        return self._routes[key]

    def _recorder(self, division: Division) -> Any:
        model, terms = self._model, len(division.counts)

        def record(data: Any, loss: tf.Tensor, tally: tf.Tensor, mask: tf.Tensor | None) -> Any:
            first = leaves(data)[0]
            model._loss_tracker.update_state(loss, sample_weight=tf.shape(first)[0])
            for index, tracker in enumerate(model._compile_loss.metrics):  # Weighted as Keras does.
                tracker.update_state(tally[index], sample_weight=first.shape[0])
            if division.loss:  # Two classes stand for all: the target, and the rest.
                _, y, weights = keras.utils.unpack_x_y_sample_weight(data)
                predictions = tf.stack([tally, 1 - tally], -1)
                set_keras_mask(predictions, mask)
                return model.compute_metrics(None, tf.zeros_like(leaves(y)[0]), predictions, weights)
            changed = losses.metric_variables(model)
            changes = tf.split(tally, [terms, *(math.prod(v.shape) for v in changed)])[1:]
            for variable, change in zip(changed, changes, strict=True):
                variable.assign_add(tf.cast(tf.reshape(change, variable.shape), variable.dtype))
            return model.get_metrics_result()

        return tf.function(record, reduce_retracing=True, autograph=False)

    def step(self, data: Any, specs: Sequence[tf.TensorSpec], training: bool) -> Any:
        route, outer = self._route(data, specs, training), self._model.optimizer
        division, layout = route.division, self._plan.layout
        fields = _fields(division, data)
        self._send()
        number, order = int(self._optimizer._iterations.numpy()), None
        if training:
            order = Order(float(outer.scale_loss(1.0)), float(np.asarray(outer.learning_rate)), number)
        micros = dealing.microbatches(self._report, self._planned, fields)
        self._steps += 1
        key = number if training else 2**62 + self._steps
        deal = dealing.Deal(fields, division.counts, layout, micros, key)
        guessing = bool(division.loss and losses.metric_variables(self._model))
        results = self._crew.deal(
            "step", [(route.number, deal.micros(rank), order, guessing) for rank in range(layout.ranks)]
        )
        if training:
            self._count(results[0].updated)
        tally = deal.matches([r.guesses for r in results]) if guessing else sum(r.tally for r in results)
        numbers = (np.asarray(x, np.float32) for x in (sum(r.loss for r in results), tally))
        return route.record(data, *numbers, fields.get(OUTPUT_MASK))

    def _count(self, updated: bool) -> None:
        outer = self._model.optimizer
        if not updated:
            outer._stateful_handle_non_finite_grads()
            return
        if outer is not self._optimizer:
            outer._stateful_handle_finite_grads([], [])
        self._optimizer._iterations._value.assign_add(1, read_value=False)
        for variable, source in self._sources:
            variables.outdate(variable, source)

    def release(self) -> None:
        """Brings the weights up to date, also for a `tf.data` pipeline, which would read them unseen."""
        for variable in self._weights:
            variables.refresh(variable)

    def close(self) -> None:
        self.release()
        for variable, _ in self._sources:
            (variables.park if variable._value is None else variables.refresh)(variable)
        self._crew.hire(None)


def _fields(division: Division, data: Any) -> Fields:
    fields = dict(zip(division.fields, (x.numpy() for x in division.prepare(*leaves(data))), strict=True))
    for name, (size, layer) in division.limits.items():
        outside = fields[name][(fields[name] >= size) | (fields[name] < PADDING)]
        if outside.size:
            text = f"A batch has the id {outside[0]}, which is not in [0, {size}) for the layer {layer}."
            raise tf.errors.InvalidArgumentError(None, None, text)
    return fields
