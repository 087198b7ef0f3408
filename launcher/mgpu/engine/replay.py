"""Running a recorded step as a few graphs, so that the host only queues work.

The engine's Python runs once for each shape of batch, and is recorded. All the calls between two actions of
the host, such as transfers, then become one graph. A step on one GPU is one upload and two graphs.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from mgpu.comm.buffers import after
from mgpu.comm.clock import Clock
from mgpu.engine.fast_call import FastCall
from mgpu.engine.recording import Call, HostAction, Symbol, record, symbols
from mgpu.engine.upload import Upload

Turn = Callable[[str], AbstractContextManager[None]]
"""Surrounds the first run of the named graph, which is when its programs compile."""


def _at_boundary(dtype: tf.DType) -> tf.DType:
    """TensorFlow keeps a graph's int32 arguments and results on the host, and would copy them both ways."""
    return tf.uint32 if dtype == tf.int32 else dtype


class _Graph:
    """Consecutive calls. They run in their order, since they write in place and their memory is planned."""

    def __init__(self, calls: list[Call], wanted: set[Symbol], arrays: "_Arrays") -> None:
        self._calls, self._arrays = calls, arrays
        made = dict.fromkeys(symbol for call in calls for symbol in call.outputs)
        read = dict.fromkeys(x for call in calls for x in call.inputs if isinstance(x, Symbol))
        outside = [x for x in read if x not in made]
        self.inputs = list(dict.fromkeys(arrays.buffer if x in arrays.places else x for x in outside))
        self.outputs = [symbol for symbol in made if symbol in wanted]
        specs = [tf.TensorSpec(x.shape, _at_boundary(x.dtype)) for x in self.inputs]
        self.function = FastCall(self._trace, specs)

    def _trace(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        known = {
            symbol: tf.bitcast(x, symbol.dtype) if x.dtype != symbol.dtype else x
            for symbol, x in zip(self.inputs, inputs, strict=True)
        }

        def value(x: Any) -> Any:
            if not isinstance(x, Symbol):
                return x
            if x not in known:
                known[x] = self._arrays.upload.unpack(known[self._arrays.buffer], self._arrays.places[x])
            return known[x]

        previous: list[tf.Operation] = []
        for call in self._calls:
            arguments = [value(x) for x in call.inputs]
            with tf.control_dependencies(previous):
                results = tf.nest.flatten(call.function(*arguments))
            known.update(zip(call.outputs, results, strict=True))
            previous = [tf.group(*previous, *results)]
        outputs = [known[symbol] for symbol in self.outputs]
        return [*(tf.bitcast(x, tf.uint32) if x.dtype == tf.int32 else x for x in outputs), after(previous)]


class _Arrays:
    """The inputs that come from the host, and the symbol of the one buffer that holds them."""

    def __init__(self, given: Sequence[Any], inputs: list[Symbol]) -> None:
        self.positions = [i for i, x in enumerate(given) if not isinstance(x, tf.Tensor)]
        self.upload = Upload([given[i] for i in self.positions])
        self.places = {inputs[position]: place for place, position in enumerate(self.positions)}
        self.buffer = Symbol(tf.TensorShape([self.upload.size]), tf.float32)


class _Program:
    """One recording, ready to run."""

    def __init__(self, function: Callable[[Any], Any], given: Any) -> None:
        flat = tf.nest.flatten(given)
        self._inputs = symbols(flat)
        self._arrays = _Arrays(flat, self._inputs)
        with record() as recording:
            self._results = function(tf.nest.pack_sequence_as(given, self._inputs))
        self._flat_results = tf.nest.flatten(self._results)
        runs = [list(run) for _, run in itertools.groupby(recording.entries, type)]
        self._parts: list[tuple[_Graph | HostAction, list[Symbol]]] = []
        """Each part comes with the symbols that nothing after it needs."""
        wanted = set(self._flat_results)
        for run in reversed(runs):
            calls = [entry for entry in run if isinstance(entry, Call)]
            actions = [entry for entry in run if isinstance(entry, HostAction)]
            parts: Sequence[_Graph | HostAction] = actions or [_Graph(calls, wanted, self._arrays)]
            for part in reversed(parts):
                self._parts.insert(0, (part, [x for x in part.inputs if x not in wanted]))
                wanted.update(part.inputs)

    def run(self, flat: list[Any], clock: Clock, name: str, turn: Turn | None) -> Any:
        known = dict(zip(self._inputs, flat, strict=True))
        if self._arrays.positions:
            known[self._arrays.buffer] = self._arrays.upload.pack([flat[i] for i in self._arrays.positions])
        for number, (part, spent) in enumerate(self._parts):
            inputs = [known[symbol] for symbol in part.inputs]
            if isinstance(part, HostAction):
                results = part.function(*inputs)
            else:
                with turn(f"{name} {number}") if turn else nullcontext(), clock.span("compute", name):
                    results = part.function(*inputs)
            known.update(zip(part.outputs, results if part.outputs else (), strict=False))
            del inputs, results
            for symbol in spent:
                known.pop(symbol, None)
        return tf.nest.pack_sequence_as(self._results, [known[symbol] for symbol in self._flat_results])


class Replay:
    """Calls `function` on nested arrays and tensors, by recording it once for each set of their shapes.

    The function may touch its inputs only through `FastCall` functions and `on_host`, and whatever else it
    does happens only once. Its results are nested results of those calls.
    """

    def __init__(self, name: str, function: Callable[[Any], Any], clock: Clock, turn: Turn) -> None:
        self._name, self._function, self._clock, self._turn = name, function, clock, turn
        self._programs: dict[tuple[Any, ...], _Program] = {}

    def __call__(self, given: Any) -> Any:
        flat = tf.nest.flatten(given)
        key = tuple(tuple(x.shape) for x in flat)
        if program := self._programs.get(key):
            return program.run(flat, self._clock, self._name, None)
        program = self._programs[key] = _Program(self._function, given)
        number = len(self._programs)
        return program.run(flat, self._clock, self._name, lambda graph: self._turn(f"{graph} {number}"))
