"""Facts for a whole step: by rule for its forward operations, and by duality for a tape's.

The gradient of a rank's rows is those rows of the gradient. The gradient of a sum's part is that of the sum.
And each rank that has used a whole value has a part of its gradient.
"""

import math
from contextlib import suppress
from dataclasses import dataclass

import tensorflow as tf

from mgpu.compat.graphs import FUNCTION_ATTRIBUTES
from mgpu.frontends.keras.partition import noise
from mgpu.frontends.keras.partition.facts import (
    Fact,
    NoRule,
    Opaque,
    Operands,
    Partial,
    PerRow,
    Whole,
    is_whole,
    require,
)
from mgpu.frontends.keras.partition.graph import Node, Value
from mgpu.frontends.keras.partition.lowering import Derivative, Slices, Step
from mgpu.frontends.keras.partition.placement import Placement
from mgpu.frontends.keras.partition.propagation import SHAPE_READERS, Propagation

_LINEAR = ("Identity", "Cast", "Reshape", "UnsortedSegmentSum")
"""Between two gradient functions, a tape applies only these to a gradient, and adds gradients up."""


@dataclass(frozen=True)
class _Forms:
    """How a gradient function takes what comes from outside it, and what its results are."""

    taken: dict[Value, Fact]
    results: dict[Value, Fact]
    on_rows: bool
    """Its forward operation runs on a rank's rows. Otherwise only the gradients are a rank's own."""


def _dual(fact: Fact) -> Fact:
    if is_whole(fact):
        return Partial()
    if isinstance(fact, Partial):
        require(fact.reduction == "Sum")
        return Whole()
    require(isinstance(fact, PerRow | Opaque))
    return fact


def _joined_batches(op: Operands) -> PerRow:
    """Batches that are put one after another, as for a GAN's critic, must be gathered for that.

    The ranks can then share out the result afresh, as a batch with several entries for each row.
    """
    parts = [op.rows(index) for index in range(len(op.facts) - 1)]
    (axis,) = op.axes(-1, op.output_rank)
    require(all(part.axis == axis for part in parts) and op.node.outputs[0].shape[axis] is None)
    return PerRow(axis, sum(part.each for part in parts))


class StepFacts(Propagation):
    """The fact of every value in a step."""

    def __init__(self, step: Step, placement: Placement, rows: set[Value], refuted: set[Value]) -> None:
        """`rows` are the batch's tensors that have a row for each example. `refuted` values have none."""
        super().__init__(dict.fromkeys(rows, PerRow()))
        self._placement, self._refuted = placement, refuted
        self.dealt = set(rows)
        """The script's process computes these whole, checks that they have rows, and deals those out."""
        self.upstream: dict[Node, dict[Value, Node]] = {}
        """For a node of a gradient function: the gradients that enter it, each with its forward node."""
        self.vanishing: set[Value] = set()
        """Gradients that are zero on a rank which has no rows."""
        self._loose = {x for x in step.batch if x not in rows and not x.shape.is_fully_defined()}
        """What the script's process makes of the batch without a rule, as from text. It is taken to have rows
        if it may have, since that costs only a check."""
        # The dual of what a gradient function computes on its way is not known, so the rules must do there.
        again = {derivative.forward.origin.gradient_call for derivative in step.derivatives}
        forms: dict[int, _Forms | None] = dict.fromkeys(number for number in again if number is not None)
        for node in step.nodes:
            number = node.origin.gradient_call
            if number is not None and number not in forms:
                forms[number] = self._forms(step.derivatives[number])
            if number is not None and (found := forms[number]):
                self._visit_gradient(node, step.derivatives[number], found)
            elif node.type != "Input" and not self._passes_gradient_on(node):
                self._visit_forward(node)

    def _visit_forward(self, node: Node) -> None:
        script_only = node in self._placement.script_only
        in_the_script = self._placement.from_weights.isdisjoint(node.outputs)
        if not (in_the_script and script_only):
            self.visit(node)
        draws_across = noise.is_draw(node) and self.fact(node.outputs[0]) != PerRow()
        if script_only or draws_across:  # If it has rows, a rank cuts its own out of the whole.
            self.operands.pop(node, None)
            for x in node.outputs:
                if not isinstance(self.fact(x), PerRow):
                    self.facts.pop(x, None)
        if node.type == "ConcatV2" and node not in self.operands:
            with suppress(NoRule):
                self.facts[node.outputs[0]] = _joined_batches(Operands(node, [*map(self.fact, node.inputs)]))
        has_rows = any(x in self._loose or not is_whole(self.fact(x)) for x in node.inputs)
        if in_the_script and has_rows and node not in self.operands:
            self._loose.update(node.outputs)
            for x in node.outputs:
                if x.shape.rank and x.shape[0] is None and x not in self._refuted and x not in self.facts:
                    self.facts[x] = PerRow()
                    self.dealt.add(x)

    def _passes_gradient_on(self, node: Node) -> bool:
        """Keeps gradients in parts, where the rules for forward operations would sum them over the ranks."""
        facts = [*map(self.fact, node.inputs)]
        if not node.origin.backward or not facts:
            return False
        if node.type in _LINEAR and facts[0] == Partial() and all(map(is_whole, facts[1:])):
            if not node.outputs[0].dtype.is_floating:
                return False
            self.settle(node, facts, [Partial()])
        elif node.type == "AddN" and node.outputs[0].dtype != tf.variant:
            form = next((fact for fact in facts if isinstance(fact, PerRow)), Partial())
            if form not in facts:
                return False
            self.settle(node, [form] * len(facts), [form])
        else:
            return False
        if self.vanishing.issuperset(node.inputs if node.type == "AddN" else node.inputs[:1]):
            self.vanishing.add(node.outputs[0])
        return True

    def _forms(self, derivative: Derivative) -> _Forms | None:
        """None if the function must be read like any other operations."""
        forward = derivative.forward
        on_rows = forward in self.operands and not all(is_whole(self.fact(x)) for x in forward.outputs)
        if forward.type == "IdentityN":  # The lean recurrence's, which hands on its inputs too.
            on_rows = isinstance(self.fact(forward.outputs[0]), PerRow)
        in_parts = any(isinstance(d, Value) and self.fact(d) == Partial() for d in derivative.upstream)
        hides_code = (
            forward.type in (*FUNCTION_ATTRIBUTES, "IdentityN") or forward in self._placement.script_only
        )
        if not derivative.linear or not (on_rows or (in_parts and not hides_code)):
            return None
        operands = self.operands[forward] if on_rows else [Whole()] * len(forward.inputs)
        forms = _Forms(dict(zip(forward.inputs, operands, strict=True)), {}, on_rows)
        try:
            for x, d in zip(forward.outputs, derivative.upstream, strict=False):
                if d is not None and (x.dtype.is_floating or x.dtype == tf.variant):
                    require(d not in forward.inputs)
                    self._take(forms, d, _dual(self.fact(x) if on_rows else Whole()))
            for operand, d in zip(operands, derivative.results, strict=False):
                if isinstance(d, Slices) and d not in derivative.upstream:
                    self._give_slices(forms, d, forward)
                elif isinstance(d, Value) and d not in derivative.upstream:
                    require(forms.results.setdefault(d, _dual(operand)) == _dual(operand))
        except NoRule:
            return None
        return forms

    def _take(self, forms: _Forms, gradient: Value | Slices, form: Fact) -> None:
        if isinstance(gradient, Slices):
            raise NoRule
        require(forms.taken.setdefault(gradient, form) == form)
        if gradient.dtype == tf.variant or form == Opaque():  # There is no way to convert these.
            fact = self.fact(gradient)
            require(type(fact) is type(form) or (form == Opaque() and isinstance(fact, PerRow)))

    def _give_slices(self, forms: _Forms, slices: Slices, gather: Node) -> None:
        require(gather.type == "GatherV2" and is_whole(forms.taken[gather.inputs[0]]))
        if forms.on_rows:
            ids = self.fact(gather.inputs[1])
            require(isinstance(ids, PerRow) and ids.axis == 0)
            forms.results.update(dict.fromkeys([slices.values, slices.indices], PerRow(0, math.nan)))
        else:
            forms.results[slices.values] = Partial()

    def _visit_gradient(self, node: Node, derivative: Derivative, forms: _Forms) -> None:
        def form(x: Value) -> Fact:
            fact = self.fact(x)
            if x.node.origin.gradient_call == node.origin.gradient_call:
                return Opaque() if x.node in self.operands else Whole()
            if x in forms.taken:
                return forms.taken[x]
            keeps_parts = not isinstance(fact, Partial) or node.type in SHAPE_READERS
            return fact if forms.on_rows and keeps_parts else Whole()

        operands = [*map(form, node.inputs)]
        entering = {x: derivative.forward for x in node.inputs if x in derivative.upstream}
        if not entering and all(map(is_whole, operands)) and forms.results.keys().isdisjoint(node.outputs):
            return
        self.settle(node, operands, [forms.results.get(x, Opaque()) for x in node.outputs])
        self.upstream[node] = entering
        self.vanishing.update(x for x in node.outputs if x in forms.results)
        for x, gradient in zip(derivative.forward.inputs, derivative.results, strict=False):
            if isinstance(gradient, Value) and gradient.node is node and x.dtype == gradient.dtype:
                gradient.shape = x.shape  # TensorFlow often loses it.
