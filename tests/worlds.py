"""Trains several cases in one world of real ranks, which saves starting TensorFlow for each.

`train` is the test's side. Run as a program, this file is a rank.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

STEPS, HALFWAY = 20, 10


def train(folder, ranks, cases, transport="mpi", **environment):
    """Each case has a `recipe` and `overrides`, and may `resume` a checkpoint afterwards."""
    from helpers import planner
    from mgpu.cluster import mpi
    from mgpu.data.prepared import prepare
    from mgpu.recipe.load import find, load

    jobs = []
    for number, case in enumerate(cases):
        plan = planner(case["recipe"], case["overrides"], ranks).plan()
        data = prepare(load(find(case["recipe"]), case["overrides"]).task())
        plan = plan.model_dump(mode="json") | case.get("plan", {})
        jobs.append(case | {"plan": plan, "data": str(data.folder), "out": str(folder / str(number))})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = mpi.mpirun(
        ranks, sys.executable, "-m", "mpi4py", __file__, str(folder / "jobs.json"), transport
    )
    environment = mpi.environment() | environment
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=1800 * len(cases)
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return [
        json.loads(Path(job["out"], "result.json").read_text()) | {"out": Path(job["out"])} for job in jobs
    ]


def _run(job, world):
    import tensorflow as tf

    from mgpu.data.order import training_batches
    from mgpu.engine.layout import Plan
    from mgpu.frontends.recipe.trainer import Trainer
    from mgpu.recipe.load import find, load
    from mgpu.run.checkpoints import Checkpoints, Progress

    recipe = load(find(job["recipe"]), [*job["overrides"], "train.keep_checkpoints=9"])
    trainer = Trainer(recipe, Path(job["data"]), Plan.model_validate(job["plan"]), world)
    checkpoints = Checkpoints(Path(job["out"]))

    def steps(last):
        order = training_batches(
            trainer.training, recipe.train.batch_size, recipe.train.seed, trainer.progress.step
        )
        for step, indices in zip(range(trainer.progress.step + 1, last + 1), order, strict=False):
            batch = trainer.feed.batch(trainer.training, indices, step)
            outcome = trainer.step(batch)
            if step in (HALFWAY, last, *job.get("saves", ())):
                trainer.save(checkpoints)
            memory = tf.config.experimental.get_memory_info("CPU:0")["current"]
            yield {
                "loss": outcome.loss,
                "norm": outcome.gradient_norm,
                "tokens": batch.tokens,
                "examples": batch.examples,
                "micros": len(batch.micros),
                "valid": trainer.evaluate(trainer.validation)
                if step % job.get("validate", last) == 0
                else None,
                "functions": len(_functions()),
                "memory": memory,
            }

    trainer.initialise()
    trainer.save(checkpoints)
    if job.get("rehearse"):
        trainer.rehearse()
    result = {"steps": list(steps(job.get("steps", STEPS))), "layout": job["plan"]["layout"]}
    result["held"] = world.share(sum(bucket.size for bucket in trainer.store.buckets))
    result["summed"] = world.share(sum(b.size for b in trainer.store.buckets if len(b.holders) > 1))
    result["updates"] = world.share((trainer.progress.updates, trainer.progress.loss_scale.value))
    if count := job.get("samples"):
        result["samples"] = trainer.task.samples(Path(job["data"]), count, trainer.predict)
    if resume := job.get("resume"):
        trainer.load(Path(resume))
        trainer.progress = Progress.model_validate_json(Path(resume, "progress.json").read_bytes())
        result["resumed"] = list(steps(STEPS))
    if world.rank == 0:
        Path(job["out"], "result.json").write_text(json.dumps(result))


def _functions():
    from tensorflow.python.eager import context

    return context.context().list_function_names()


def _main(jobs, transport):
    from mgpu.cluster.devices import cpu_devices
    from mgpu.worker.device_setup import set_up_device

    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    set_up_device(cpu_devices(size, 1 << 30)[rank])
    from mgpu.comm.world import World

    world = World(transport)
    for job in json.loads(Path(jobs).read_text()):
        _run(job, world)
    world.close()


if __name__ == "__main__":
    _main(*sys.argv[1:])
