"""What the planner needs to know of a script's step, from the fields of one batch."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import tensorflow as tf

from mgpu.engine.backward_split import BlockGraph, trace
from mgpu.engine.graph_chain import GraphBlock, GraphChain
from mgpu.frontends.keras.partition.split_step import EngineWork, SplitStep
from mgpu.model import Fields, Lookup, Loss
from mgpu.plan.graphs import Reader
from mgpu.plan.hardware import Hardware
from mgpu.plan.problem import Problem, Sampled
from mgpu.plan.profile import Rates
from mgpu.plan.tracer import WAYS, profile_of
from mgpu.recipe.settings import Parallel, Xla


def _with_static_shapes(
    chain: GraphChain, fields: dict[str, tf.TensorShape], guess: list[int]
) -> tuple[GraphChain, dict[str, BlockGraph]]:
    """Follows the fields' shapes through the chain. Sizes that TensorFlow cannot infer come from `guess`."""

    def settled(shape: tf.TensorShape) -> tf.TensorShape:
        sizes = iter(guess)
        return tf.TensorShape([next(sizes, 1) if n is None else n for n in shape]) if shape.rank else shape

    specs = chain.specs | {
        name: tf.TensorSpec(shape, chain.specs[name].dtype) for name, shape in fields.items()
    }
    chain, graphs = replace(chain, specs=specs), {}
    for link in chain.links:
        if isinstance(link, GraphBlock):
            graphs[link.name] = graph = trace(chain, link, "none", fuse=False)
            specs.update(
                (name, tf.TensorSpec.from_tensor(x))
                for name, x in zip(link.writes, graph.outputs, strict=True)
            )
            for x in (x for op in graph.graph.get_operations() for x in op.outputs):
                if not x.shape.is_fully_defined():
                    x.set_shape(settled(x.shape))
        elif isinstance(link, Lookup):
            specs[link.name] = tf.TensorSpec(
                [*specs[link.ids].shape, link.table.width], specs[link.name].dtype
            )
        elif isinstance(link, Loss):
            for name in link.writes:
                specs[name] = tf.TensorSpec(specs[link.targets].shape, specs[name].dtype)
    specs.update({name: tf.TensorSpec(settled(spec.shape), spec.dtype) for name, spec in specs.items()})
    return chain, graphs


class ScriptWorkload:
    """A step on the engine, as a `mgpu.plan.planner.Workload`."""

    batch_key = "batch_size"

    def __init__(
        self,
        step: SplitStep,
        values: Fields,
        rows: int,
        batch_size: int,
        pins: Parallel,
        xla: Xla,
        timed: Callable[[str], Rates],
    ) -> None:
        """The `values` of the step's fields are for so many `rows`. `timed` gives the processor's rates."""
        work = step.work
        assert isinstance(work, EngineWork)
        self.modules: list[Path] = []
        chain, arrays = work.chain, [values[field.name] for field in step.fields]
        weights = [weight.shape for link in chain.links for weight in link.weights]
        reader = Reader(1, (n for shape in (*weights, *(x.shape for x in arrays)) for n in shape if n))
        shapes, lengths = {}, [1]
        for field, x in zip(step.fields, arrays, strict=True):
            first = [len(x) // rows * reader.shape[0]] if field.by_rows else x.shape[:1]
            shapes[field.name] = tf.TensorShape([*first, *x.shape[1:]])
            lengths += [
                n for n, known in zip(x.shape[1:], field.source.shape[1:], strict=False) if known is None
            ]
        chain, graphs = _with_static_shapes(chain, shapes, [reader.shape[0], max(lengths), max(lengths)])
        profile = profile_of(chain, reader, WAYS[0], lambda block: graphs[block.name])
        targets = [values[link.targets] for link in chain.links if isinstance(link, Loss)]
        tokens = math.prod(len(x) // rows for x in targets)
        self._timed, self._precision = timed, chain.dtype.name
        self._facts = {
            "profile": profile.model_copy(update={"separable": chain.separable}),
            "precision": self._precision,
            "xla": xla,
            "slots": max(map(len, work.update.slots.values()), default=0) if work.update else 0,
            "batch_size": batch_size,
            "longest": (1,),
            "batches": (Sampled(batch_size, (1,), batch_size * tokens),),
            "pins": pins,
        }

    def problem(self, hardware: Hardware) -> Problem:
        return hardware.problem(None if hardware.gpu else self._timed(self._precision), **self._facts)

    def economies(self, problem: Problem, hardware: Hardware, fits: Callable[[Problem], object]) -> list[str]:
        """The script decides its model and its data."""
        return []
