"""A function of the script's that runs on the ranks. Like `tf.function`, it traces each kind of batch."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from mgpu.compat.tapes import UnliftableError
from mgpu.engine.layout import RECOMPUTE_SPAN
from mgpu.errors import InputError
from mgpu.frontends.keras.batches import Batch, like
from mgpu.frontends.keras.call import SplitCall
from mgpu.frontends.keras.capture import capture
from mgpu.frontends.keras.request import Halt
from mgpu.frontends.keras.session import Session
from mgpu.layers.tracing import Options

_INITIALIZED_FROM_A_BATCH = (
    "{} creates a variable whose first value depends on the batch. "
    "Call the model on a batch before the first step."
)


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """The partitioner follows a graph by recursion, in calls from Python to Python, which need no C stack."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**6)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@dataclass(frozen=True)
class _Variant:
    kind: str
    with_rows: tuple[bool, ...]
    specs: list[tf.TensorSpec]
    call: SplitCall

    def takes(self, batch: Batch) -> bool:
        return (
            self.kind == batch.kind
            and all(has or not needs for has, needs in zip(batch.with_rows, self.with_rows, strict=True))
            and all(
                spec.shape.is_compatible_with(x.shape)
                for spec, x in zip(self.specs, batch.tensors, strict=True)
            )
        )


class DistributedFunction:
    """Takes the place of `tf.function(step)`."""

    def __init__(
        self, session: Session, name: str, step: Callable[..., Any], jit: Callable[[], bool], training: bool
    ) -> None:
        """`jit()` says whether the script would have XLA compile it."""
        self._session, self._name, self._step, self._jit, self._training = session, name, step, jit, training
        self._variants: list[_Variant] = []
        self._by_shapes: dict[Any, SplitCall] = {}

    def __call__(
        self, batch: Batch, specs: Sequence[tf.TensorSpec] = (), more: Sequence[tf.Tensor] = ()
    ) -> Any:
        """`specs` cover the batches that are still to come. The step takes `more` after the batch."""
        session, start = self._session, time.perf_counter()
        try:
            with session.signals.held():
                call = self.traced(batch, specs, more)
                with _deep_recursion():
                    results, losses = call(batch, list(more))
                if call.trains:
                    session.note_step()
                    loss = sum(map(float, losses)) if losses else None
                    session.log.add_step(loss, batch.all_rows, time.perf_counter() - start, call.peak_bytes)
        except InputError as refusal:
            session.halt(Halt(refusal))
        except Halt as halt:
            session.halt(halt)
        return results

    def traced(self, batch: Batch, specs: Sequence[tf.TensorSpec], more: Sequence[tf.Tensor]) -> SplitCall:
        if (key := (batch.kind, batch.shapes)) not in self._by_shapes:
            variant = next((x for x in self._variants if x.takes(batch)), None)
            self._by_shapes[key] = (variant or self._trace(batch, specs, more)).call
        return self._by_shapes[key]

    def variables(self) -> list[tf.Variable]:
        """Those that its first trace uses."""
        return self._variants[0].call.variables if self._variants else []

    def _trace(self, batch: Batch, specs: Sequence[tf.TensorSpec], more: Sequence[tf.Tensor]) -> _Variant:
        """A step that needs to know a size as a number is traced again with that size."""
        session, count = self._session, len(batch.tensors)
        pins, gpu = session.request.pins, session.director.restarts.hardware.gpu is not None
        jit = pins.xla == "blocks" if pins.xla else self._jit()
        xla = pins.xla or ("blocks" if jit and gpu else "kernels")
        span = RECOMPUTE_SPAN if pins.recompute == "time" else 0
        options = Options(
            self._training,
            fuse=xla == "kernels",
            span=span,
            transpose=self._training and xla == "kernels",
            whole=xla == "blocks",
        )

        def step(*flat: tf.Tensor) -> Any:
            return self._step(like(batch.specs, flat[:count]), *flat[count:])

        others = [specs, *(x.specs for x in self._variants if x.kind == batch.kind)]
        signatures = batch.signatures(others)
        for signature in signatures:
            try:
                with session.tracing():
                    captured = capture(step, [*signature, *map(tf.TensorSpec.from_tensor, more)], options)
                break
            except UnliftableError:
                raise InputError(_INITIALIZED_FROM_A_BATCH.format(self._name)) from None
            except Exception:
                if signature is signatures[-1]:
                    raise
        with _deep_recursion():
            call = SplitCall(session, self._name, captured, xla, jit)
        self._variants.append(_Variant(batch.kind, batch.with_rows, signature, call))
        return self._variants[-1]
