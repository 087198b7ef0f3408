"""Writing calls of TensorFlow functions onto a tape, without running them."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tape import Call, Tape, Value, sample, sample_name

Function = Callable[..., Sequence[tf.Tensor]]

_DTYPES = {"bf": "bfloat", "f": "float", "i": "int", "ui": "uint"}
_MAIN = re.compile(r"func\.func @main\((.*)\) -> (.*) \{\n")
_TYPE = re.compile(r"tensor<((?:\d+x)*)([a-z]+)(\d+)>")
_ALIAS = re.compile(r"parameter_number = (\d+) : i64\}, output_index = array<i64(?:: (\d+))?>")
_LARGEST_SHAPE = 8
"""Elements of an int32 tensor that may be a shape, which XLA needs while it compiles."""

Spec = tuple[tuple[int, ...], str]


@dataclass(frozen=True)
class _Program:
    index: int
    function: Function
    parameters: list[int]
    """The arguments that did not become constants."""
    results: list[Spec]
    replaced: dict[int, int]
    """For each result that is a variable's new value, that argument."""
    shapes: dict[int, np.ndarray]
    """The results that may be shapes."""


class Recorder:
    """With `check`, each call does run, and the tape keeps samples of its results."""

    def __init__(self, tape: Tape, check: bool) -> None:
        self.tape, self._check = tape, check
        self._programs: dict[object, _Program] = {}
        self._known: dict[str, np.ndarray] = {}

    def given(
        self, shape: Sequence[int], dtype: tf.DType, state: bool = False, positive: bool = False
    ) -> Value:
        """A new value, which is random unless a call makes it."""
        value = Value(f"v{len(self.tape.values)}", tuple(shape), dtype.name, state, positive)
        self.tape.values[value.name] = value
        return value

    def exact(self, array: np.ndarray) -> Value:
        value = self.given(array.shape, tf.as_dtype(array.dtype))
        self.tape.arrays[value.name] = self._known[value.name] = array
        return value

    def call(
        self, label: str, function: Function, inputs: Sequence[Value], variables: Sequence[Value] = ()
    ) -> list[Value]:
        """Records `function(*inputs, *variables)`, which may assign to the variables."""
        shapes = {i: self._known[x.name] for i, x in enumerate(inputs) if _is_shape(x.shape, x.dtype)}
        arguments = [self.exact(_marked(shapes[i], i)) if i in shapes else x for i, x in enumerate(inputs)]
        arguments += variables
        key = (function, *((x.shape, x.dtype) for x in arguments), repr(shapes))
        fresh = key not in self._programs
        tensors = [self._tensor(x) for x in arguments] if fresh or self._check else []
        tensors[len(inputs) :] = map(tf.Variable, tensors[len(inputs) :])
        if fresh:
            self._programs[key] = self._export(functools.partial(_unmarked, function, shapes), tensors)
        program = self._programs[key]
        outputs = [
            arguments[program.replaced[i]] if i in program.replaced else self.given(shape, tf.as_dtype(dtype))
            for i, (shape, dtype) in enumerate(program.results)
        ]
        self._known |= {outputs[i].name: shape for i, shape in program.shapes.items()}
        if self._check:
            results = [*program.function(*tensors), *(tensors[i] for i in program.replaced.values())]
            for output, result in zip(outputs, results, strict=True):
                self._known[output.name] = result.numpy()
                self.tape.arrays[sample_name(len(self.tape.calls), output.name)] = sample(result.numpy())
        names = [arguments[i].name for i in program.parameters]
        self.tape.calls.append(Call(label, program.index, names, [x.name for x in outputs]))
        return outputs[: len(outputs) - len(program.replaced)]

    def _tensor(self, value: Value) -> tf.Tensor:
        if value.name in self._known:
            return tf.constant(self._known[value.name])
        if self._check:
            return tf.constant(self.tape.initial(value.name))
        return tf.constant(np.zeros(value.shape, value.dtype))

    def _export(self, function: Function, tensors: list[tf.Tensor]) -> _Program:
        compiled = tf.function(lambda *x: list(function(*x)), jit_compile=True, autograph=False)
        text = compiled.experimental_get_compiler_ir(*tensors)(stage="stablehlo")
        taken, results = map(_specs, _MAIN.findall(text)[0])
        parameters: list[int] = []
        for index, x in enumerate(tensors):
            if taken[len(parameters) :][:1] == [(tuple(x.shape), x.dtype.name)]:
                parameters.append(index)
        assert len(parameters) == len(taken)
        aliases = {int(result or 0): int(parameter) for parameter, result in _ALIAS.findall(text)}
        replaced = {result: parameters[aliases[result]] for result in sorted(aliases)}
        wanted = [i for i, spec in enumerate(results) if _is_shape(*spec) and i not in replaced]

        def shapes_only(*x: tf.Tensor) -> list[tf.Tensor]:
            found = compiled(*x)
            return [found[i] for i in wanted]

        found = tf.function(shapes_only, jit_compile=True, autograph=False)(*tensors) if wanted else []
        self.tape.programs.append(_portable(text, aliases))
        shapes = {i: np.asarray(x) for i, x in zip(wanted, found, strict=True)}
        return _Program(len(self.tape.programs) - 1, compiled, parameters, results, replaced, shapes)


def _is_shape(shape: tuple[int, ...], dtype: str) -> bool:
    return dtype == "int32" and len(shape) < 2 and sum(shape) <= _LARGEST_SHAPE


def _marked(shape: np.ndarray, position: int) -> np.ndarray:
    """XLA drops the arguments that it needs as constants. A size of its own shows which ones those were."""
    return np.resize(shape, [1, 1, 1, _LARGEST_SHAPE + position])


def _unmarked(function: Function, shapes: dict[int, np.ndarray], *x: tf.Tensor) -> Sequence[tf.Tensor]:
    restored = {i: tf.reshape(x[i][0, 0, 0, : shape.size], shape.shape) for i, shape in shapes.items()}
    return function(*(restored.get(i, tensor) for i, tensor in enumerate(x)))


def _specs(types: str) -> list[Spec]:
    return [
        (tuple(map(int, sizes.split("x")[:-1])), "bool" if bits == "1" else _DTYPES[kind] + bits)
        for sizes, kind, bits in _TYPE.findall(types)
    ]


def _portable(text: str, aliases: dict[int, int]) -> str:
    """Without the MHLO dialect, in which TensorFlow writes its updates in place and JAX does not."""
    text = re.sub(r"module @\S+ attributes .*", "module {", text).replace("mhlo.copy", "stablehlo.convert")
    head, main = text.split("func.func @main")
    for result, parameter in aliases.items():
        alias = rf"\g<0> {{tf.aliasing_output = {result} : i32}}"
        main = re.sub(rf"%arg{parameter}: tensor<\w+>", alias, main, count=1)
    return f"{head}func.func @main{main}"
