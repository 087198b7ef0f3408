"""Planning a script's model from its first batch, and whether the engine is worth its start-up."""

import math
from dataclasses import replace

import keras
import tensorflow as tf

from mgpu.files import write_whole
from mgpu.plan import cache
from mgpu.plan.calibrate import measure
from mgpu.plan.graphs import Reader
from mgpu.plan.problem import Problem, Sampled
from mgpu.plan.profile import Rates
from mgpu.plan.report import Report, describe
from mgpu.plan.search import ranked
from mgpu.plan.tracer import WAYS, merged, profile_of
from mgpu.recipe.settings import Parallel
from mgpu.script.division import TARGETS, Division
from mgpu.script.graphs import leaves
from mgpu.script.outline import Outline
from mgpu.script.recurrent import is_lean
from mgpu.script.request import Request
from mgpu.units import MIB, size

_MANY_WEIGHTS = 1 << 22
"""From here on, sharing out the update repays the engine's extra calls."""


def free_bytes(request: Request) -> int:
    """Rank 0 also holds the script's own model, and on CPU its data."""
    used = tf.config.experimental.get_memory_info("GPU:0" if request.hardware.gpu else "CPU:0")["current"]
    return request.hardware.memory - used


def _weight_bytes(outline: Outline) -> int:
    return 4 * sum(math.prod(v.shape) for v in outline.model.trainable_weights)


def _tensor_bytes(outline: Outline) -> list[int]:
    """Of each tensor that the forward pass makes."""
    tensors = (x for op in outline.graph.get_operations() for x in op.outputs if x.dtype.is_floating)
    views = ("Reshape", "Identity", "ReadVariableOp", "Placeholder")
    return [x.dtype.size * (x.shape.num_elements() or 0) for x in tensors if x.op.type not in views]


def keras_bytes(outline: Outline, ranks: int) -> float:
    """Roughly what Keras's own step needs: its optimizer, and every tensor of the forward pass."""
    return 5 * _weight_bytes(outline) + 1.5 * sum(_tensor_bytes(outline)) / ranks


def may_fit_whole(outline: Outline, slots: int, request: Request) -> bool:
    """False only if Keras's own step cannot fit: its optimizer's state and one tensor already do not."""
    state = 0 if outline.model.optimizer.built else slots * _weight_bytes(outline)
    return state + max(_tensor_bytes(outline), default=0) / request.hardware.count < free_bytes(request)


def copies_save_memory(outline: Outline, ranks: int) -> bool:
    """Whole copies share out the forward pass, but summing their gradients takes room for three more."""
    return keras_bytes(outline, 1) - keras_bytes(outline, ranks) > 3 * _weight_bytes(outline)


def gains(division: Division, request: Request) -> bool:
    model, hardware = division.outline.model, request.hardware
    recurrent = any(map(is_lean, model._flatten_layers()))
    if keras_bytes(division.outline, hardware.count) > free_bytes(request) / 2:
        return True
    if recurrent and hardware.gpu:  # There Keras has cuDNN.
        return False
    return (
        recurrent
        or division.sharded
        or sum(math.prod(v.shape) for v in model.trainable_weights) >= _MANY_WEIGHTS
    )


def _rates(request: Request, precision: str) -> Rates:
    hardware = request.hardware
    if hardware.gpu:
        return hardware.gpu.rates(precision)  # type: ignore[arg-type]
    path = cache.rates_path(max(len(hardware.cores) // hardware.count, 1), precision)
    if not (rates := cache.read(path, Rates)):
        rates = measure(tf.as_dtype(precision))
        write_whole(path, rates.model_dump_json())
    return rates


def _compiles(model: keras.Model) -> bool:
    """A stock recurrence hands lists from pass to pass, which cannot leave a compiled function."""
    layers = [layer for layer in model._flatten_layers() if not is_lean(layer)]
    wrappers = (keras.Model, keras.layers.Bidirectional)
    return all(
        not isinstance(p, keras.layers.RNN) and (p.supports_jit or isinstance(p, wrappers)) for p in layers
    )


def problem(first: Division, data: object, slots: int, request: Request) -> Problem:
    model, hardware, batch = first.outline.model, request.hardware, leaves(data)
    shapes = [x.shape[1:] for x in first.chain.specs.values()] + [v.shape for v in model.weights]
    reader, rows = Reader(1, (n for shape in shapes for n in shape if n)), len(batch[0])
    specs = [tf.TensorSpec([reader.shape[0], *x.shape[1:]], x.dtype) for x in batch]
    chain = Division(Outline(model, data, specs, True, first.outline.widths)).chain
    xla = request.pins.xla or ("blocks" if hardware.gpu and _compiles(model) else "kernels")
    precision, recurrent = chain.dtype.name, any(map(is_lean, model._flatten_layers()))
    profiles = [profile_of(chain, reader, ways, xla != "none") for ways in WAYS[: 1 + recurrent]]
    tokens = math.prod(chain.specs[TARGETS].shape[1:]) if TARGETS in chain.specs else 1
    return Problem(
        profile=merged(*profiles),
        rates=_rates(request, precision),
        devices=hardware.count,
        memory=free_bytes(request),
        cores=None if hardware.gpu else len(hardware.cores),
        precision=precision,
        xla=xla,
        slots=slots + (precision == "float32"),  # Keras's optimizers work on a copy of their own.
        batch_size=rows,
        longest=(1,),
        batches=(Sampled(rows, (1,), rows * tokens),),
        pins=request.pins,
        hosts=hardware.hosts,
        network_gbps=hardware.network_gbps,
    )


def plan(problem: Problem, request: Request) -> Report:
    best = ranked(problem)
    for _ in range(request.failures):
        stage = max(best[0].memories, key=lambda stage: stage.needed)
        best = ranked(replace(problem, memory=stage.state + (stage.needed - stage.state) // 2))
    report = describe(best)
    report.fits, report.memory_limit = report.needed_bytes <= problem.memory, problem.memory
    if not report.fits:
        lacking = size(1.01 * report.needed_bytes + MIB + request.hardware.memory - problem.memory)
        counts = (n for n in (2**power for power in range(1, 7)) if n > problem.devices)
        free = replace(problem, pins=Parallel(xla=request.pins.xla), hosts=())
        more = next((n for n in counts if ranked(replace(free, devices=n))[0].fits), None)
        report.remedies = [f"{lacking} of memory on each device", *[f"{more} of these devices"] * bool(more)]
    return report
