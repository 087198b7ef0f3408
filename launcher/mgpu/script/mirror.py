"""The script's own step on every rank, with its models' calls split by rows. See `mgpu.script.rows`."""

import functools
import random
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from mgpu.comm.world import World
from mgpu.script import variables
from mgpu.script.calls import intercepted
from mgpu.script.crew import Crew
from mgpu.script.graphs import Program, Unsplittable, leaves, nodes, outline_of, traced
from mgpu.script.rows import OWN_SCOPE, SEED_STRIDE, Rows, total_of
from mgpu.script.trial import Findings, examine

_TOTAL = "sum_over_ranks"


class Replica:
    """A rank's copy of the steps and of the variables that they use. Rank 0 works on the script's own."""

    def __init__(self, world: World) -> None:
        world.connect([tuple(range(world.size))])
        self._world, self._rank = world, tf.constant(world.rank)
        self.steps: dict[int, Callable[..., Any]] = {}
        self._resources: dict[int, Any] = {}
        self._python = functools.partial(total_of, world)
        # A graph knows a Python function by a token, which holds only in this process.
        self._graph, _, call = traced(self.total, [tf.TensorSpec([None])])
        self._token = call.op.get_attr("token")

    def total(self, flat: tf.Tensor) -> tf.Tensor:
        return tf.py_function(self._python, [flat], tf.float32, name=_TOTAL)

    def learn(self, key: int, program: Program, resources: list[int], new: dict[int, Any]) -> None:
        if self._world.rank:
            for name, value in new.items():
                self._resources[name] = _table(*value) if isinstance(value, tuple) else tf.Variable(value)
            for node in nodes(program.definition):
                if "token" in node.attr:
                    node.attr["token"].s = self._token
                if "seed2" in node.attr and OWN_SCOPE in node.name:
                    node.attr["seed2"].i += self._world.rank * SEED_STRIDE
            self.steps[key] = program.function([_handle(self._resources[name]) for name in resources])

    def step(self, key: int, data: list[Any], changed: dict[int, Any]) -> Any:
        for name, value in changed.items():
            self._resources[name].assign(value)
        results = self.steps[key](*data, self._rank)
        return None if self._world.rank else results


def _table(keys: Any, values: Any) -> tf.lookup.StaticHashTable:
    """Each lookup names its own default."""
    values = tf.constant(values)
    start = tf.lookup.KeyValueTensorInitializer(tf.constant(keys), values)
    return tf.lookup.StaticHashTable(start, tf.zeros([], values.dtype))


def _handle(resource: Any) -> tf.Tensor:
    return resource.handle if isinstance(resource, tf.Variable) else resource.resource_handle


class Mirror:
    def __init__(self, crew: Crew, model: keras.Model, findings: Findings, data: Any, idle: set[int]) -> None:
        self._crew, self._model, self._idle = crew, model, idle
        crew.hire(Replica)
        self._functions = {True: self._function(model.train_step, findings)}
        self._keys: dict[Any, int] = {}
        self._sent: dict[int, Any] = {}
        self._everything = False
        self._prepare(data, training=True)

    def _function(self, step: Callable[[Any], Any], findings: Findings) -> Any:
        if not findings.means:
            raise Unsplittable(findings.obstacles)

        def split(data: Any, rank: tf.Tensor) -> Any:
            graph = tf.compat.v1.get_default_graph()
            graph.seed = random.SystemRandom().getrandbits(30) if graph.seed is None else graph.seed
            rows = Rows(rank, self._crew.world.size, self._crew.worker.total, self._idle)
            left = {model: iter(calls) for model, calls in findings.means.items()}
            splitting = intercepted(
                lambda m, arguments: rows.call(m, arguments, next(left[m])), left.__contains__
            )
            with splitting, findings.unconnected.restoring():
                return step(data)

        return tf.function(split, reduce_retracing=True, autograph=False)

    def _teach(self, concrete: Any) -> int:
        graph, key, replica = concrete.graph, id(concrete), self._crew.worker
        if key in replica.steps:
            return key
        inputs = graph.inputs[: len(graph.inputs) - len(graph.captures)]
        program = Program(graph, inputs, graph.outputs, graph.control_outputs)
        for node in nodes(program.definition):
            if "token" in node.attr and _TOTAL not in node.name:
                raise Unsplittable(f"{node.name} calls back into Python, which only rank 0 could do")
        tables = [getattr(layer, "lookup_table", None) for layer in self._model._flatten_layers()]
        known = {id(_handle(x)): x for x in (*graph.variables, *filter(None, tables))}
        if any(id(handle) not in known for handle in program.resources):
            raise Unsplittable(
                "its step uses a summary writer, an iterator or a table outside Keras's layers"
            )
        used = [known[id(handle)] for handle in program.resources]
        new = {id(x): x for x in used if id(x) not in self._sent}
        values = {
            name: x.numpy() if isinstance(x, tf.Variable) else tuple(part.numpy() for part in x.export())
            for name, x in new.items()
        }
        self._crew.call("learn", key, program, [*map(id, used)], values)
        self._sent |= new
        replica.steps[key] = concrete
        return key

    def _prepare(self, data: Any, training: bool) -> int:
        shapes = (training, outline_of(data), *((x.shape, x.dtype) for x in leaves(data)))
        if shapes not in self._keys:
            if training not in self._functions:
                step = self._model.test_step
                self._functions[training] = self._function(step, examine(step, data))
            self._keys[shapes] = self._teach(
                self._functions[training].get_concrete_function(data, tf.constant(0))
            )
        return self._keys[shapes]

    def step(self, data: Any, specs: Any, training: bool) -> Any:
        key = self._prepare(data, training)
        sent = [(name, x) for name, x in self._sent.items() if isinstance(x, tf.Variable)]
        with variables.unwatched():
            changed = {name: x.numpy() for name, x in sent if variables.was_used(x) or self._everything}
            self._everything = False
            others = (key, [x.numpy() for x in leaves(data)], changed)
            return self._crew.deal("step", [(key, [data], {}), *[others] * (self._crew.world.size - 1)])[0]

    def release(self) -> None:
        """Sending everything again ends any drift from rounding."""
        self._everything = True

    def close(self) -> None:
        self._crew.hire(None)
