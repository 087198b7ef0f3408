"""For ranks on null GPUs: notes what each step asks of the GPU.

Name this module in `Machine(supplies=...)`. Each rank then adds lines to a file that `readings` reads.
"""

import json
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import null_gpu

_EARLY_STEPS, _EVERY = 20, 100
"""Reading the counts takes longer than a small step, so later steps are left alone, to be timed."""

_so_far = {"compile_seconds": 0.0, "tokens": 0, "positions": 0}


def readings(machine, rank=0):
    """The counts since the start of its process, by the step after which they were read."""
    lines = (machine.folder / f"steps-{rank}.jsonl").read_text().splitlines()
    return {reading["step"]: reading for reading in map(json.loads, lines)}


def per_step(found, first, last):
    return {name: (found[last][name] - found[first][name]) / (last - first) for name in found[last]}


def _processor_seconds():
    """XLA runs ptxas as a child."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


@null_gpu.after_import("mgpu.frontends.recipe.trainer")
def _probe(module):
    step, turn = module.Trainer.step, module.Turns.turn

    @contextmanager
    def timed_turn(*arguments):
        start = _processor_seconds()
        with turn(*arguments):
            yield
        _so_far["compile_seconds"] += _processor_seconds() - start

    def probed_step(trainer, batch, *more):
        outcome, fields = step(trainer, batch, *more), trainer.executor._own(batch)[0]
        for side in [side for side in ("source", "target") if side in fields]:
            _so_far["tokens"] += int((fields[side] >= 0).sum())
            _so_far["positions"] += fields[side].size
        number = trainer.progress.step
        if number <= _EARLY_STEPS or number % _EVERY == 0:
            reading = {"step": number, **null_gpu.totals(null_gpu.own_counts()), **_so_far}
            with Path(os.environ["NULL_GPU_FOLDER"], f"steps-{trainer.world.rank}.jsonl").open("a") as file:
                print(json.dumps(reading), file=file)
        return outcome

    module.Trainer.step, module.Turns.turn = probed_step, timed_turn
