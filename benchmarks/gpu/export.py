"""Writes one GPU's share of a recipe's worst step to a tape, for `replay.py`. Needs TensorFlow but no GPU."""

import argparse
import gc
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
from tape import Tape

from mgpu.cluster.devices import cores
from mgpu.data.prepared import prepare
from mgpu.frontends.recipe.workload import RecipeWorkload
from mgpu.plan import speed
from mgpu.plan.hardware import find_instance, of_instance
from mgpu.plan.planner import Planner
from mgpu.plan.problem import Sampled
from mgpu.plan.report import describe
from mgpu.plan.search import ranked
from mgpu.recipe.load import find, load
from mgpu.units import GIB
from mgpu.worker import device_setup
from mgpu.worker.job import Device


def export(options: argparse.Namespace) -> Tape:
    recipe = load(find(options.recipe), [*options.set, "parallel.stages=1"])
    task, tape = recipe.task(), Tape(shlex.join([options.recipe, *options.set]))
    data = prepare(task)
    hardware = replace(of_instance(find_instance(options.instance)), count=options.gpus)
    problem = Planner(RecipeWorkload(recipe, data), hardware).problem
    worst = Sampled(problem.batch_size, problem.longest, problem.batch_size * problem.longest[-1])
    estimates = ranked(replace(problem, batches=(worst,)))
    plan, choice = describe(estimates), estimates[0].choice

    device = Device(memory=64 * GIB, cores=cores())
    device_setup.set_up_device(device)
    from recorder import Recorder
    from step import PASSES, UPDATE, record_passes, record_update
    from stock import record_stock

    from mgpu.engine.chain import Chain
    from mgpu.engine.feed import Feed

    recorder, rows = Recorder(tape, options.check), choice.splitter.worst_rows
    if options.stock:
        rows = problem.batch_size // options.gpus
        tape.title += f": stock Keras, {plan.precision}, {rows} rows"
        record_stock(recorder, recipe.model, rows, problem.longest[0], plan.precision)
        return tape

    chain = Chain(task, data.folder, plan.precision)
    examples = task.examples(data.folder, "train")
    assert examples is not None
    batch = Feed(choice.splitter, 0, 0).batch(examples, np.arange(problem.batch_size), step=1)
    record_passes(recorder, chain, plan, [micro[0] for micro in batch.micros], rows)
    record_update(recorder, chain, plan, recipe.train.optimizer)

    tape.title += f": {plan.layout}, {plan.precision}, {rows} rows of {problem.longest}"
    tape.flags = device_setup.environment(device.model_copy(update={"gpu": "0"})).get("XLA_FLAGS", "")
    memory = plan.stage_memory[0]
    tape.state_bytes, tape.planned_bytes = memory.state, memory.peak - memory.state
    for link, seconds in zip(chain.links, speed.link_seconds(choice).tolist(), strict=True):
        tape.planned_seconds |= {f"{link.name} {name}": x for name, x in zip(PASSES, seconds, strict=True)}
    tape.planned_seconds[UPDATE] = float(speed.update_seconds(choice, 0))
    return tape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("out", type=Path, help="the tape, an .npz file")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--gpus", type=int, default=1, help="how many share the batch")
    parser.add_argument("--instance", default="p5.48xlarge", help="the machine to plan for")
    parser.add_argument("--check", action="store_true", help="run the step here, for the replay to compare")
    parser.add_argument("--stock", action="store_true", help="lstm_lm in stock Keras instead")
    options = parser.parse_args()
    gc.disable()  # Tracing makes millions of objects and frees few.
    tape = export(options)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    tape.save(options.out)
    print(f"{tape.title}: {len(tape.calls)} calls of {len(tape.programs)} programs")


if __name__ == "__main__":
    main()
