"""A rank that trains a recipe: sets up its device, runs the loop, and saves what it can after a failure."""

import gc
import os
import signal
import threading
import traceback

from mgpu.engine.layout import Plan
from mgpu.files import full_disk
from mgpu.frontends.python import flush_files
from mgpu.inference.validation_scorer import score_checkpoint
from mgpu.recipe.load import BUNDLED, load
from mgpu.run.folder import Marker, read_marker
from mgpu.worker.device_setup import reserve, set_up_device
from mgpu.worker.failures import describe_failure
from mgpu.worker.heartbeat import Heartbeat
from mgpu.worker.job import Job, Reporter


def train(job: Job, rank: int, stop: threading.Event, report: Reporter) -> None:
    def terminated(*_: object) -> None:
        stop.set()
        report("terminated", rank=rank)

    signal.signal(signal.SIGTERM, terminated)
    heartbeat = Heartbeat(report, rank, min(job.hang_seconds / 8, 2))
    gc.disable()  # Importing and tracing make millions of objects and free few. Scanning them takes seconds.
    set_up_device(job.devices[rank])
    reserve(job.devices[rank])

    import tensorflow as tf

    with heartbeat.joining():
        from mgpu.comm.world import Alarm, World
    from mgpu.frontends.recipe.loop import Loop
    from mgpu.frontends.recipe.trainer import Trainer, ValidationOutOfMemory

    world, loop = World(job.transport), None
    heartbeat.mark = lambda: world.waited
    heartbeat.stalled = lambda: world.stalled
    try:
        plan = Plan.model_validate_json((job.run / "plan.json").read_bytes())
        recipe = load(job.run / "recipe.yaml")
        trainer = Trainer(recipe, job.data, plan, world)
        loop = Loop(trainer, job.run, stop, report, score_checkpoint, heartbeat.patient)
        marker = read_marker(job.run) or Marker()
        loop.restore(marker.scale, marker.earlier_scale)
        reason = loop.train(job.steps, job.profile)
    except Exception as error:
        # Weights change only after all ranks have finished a step's passes. If this one failed sooner,
        # every rank still has the last step's state, and saving it loses nothing.
        rescue = loop is not None and loop.rescuable
        if not isinstance(error, Alarm):
            failure = describe_failure(job, rank, error)
            if isinstance(error, tf.errors.ResourceExhaustedError) and not full_disk(error):
                message = f"Rank {rank} ran out of memory. Its log is {job.log(rank)}."
                failure = {"cause": "memory", "message": message}
            elif isinstance(error, ValidationOutOfMemory):
                message = f"Rank {rank} ran out of memory in validation. Its log is {job.log(rank)}."
                failure = {"cause": "validation", "message": message}
            rescue &= failure["cause"] not in ("link", "reserve")  # Other GPUs may be stuck in the transfer.
            report("failure", **failure, orderly=rescue)
        if not (loop and rescue):
            os._exit(1)
        world.abandon()
        traceback.clear_frames(error.__traceback__)
        loop.save()
        os._exit(1)

    count = trainer.settings.samples
    lines = trainer.task.samples(job.data, count, trainer.predict) if count and reason != "stopped" else []
    if rank == 0:
        for line in lines:
            report("sample", text=line)
        report("end", reason=reason, step=trainer.progress.step)
    if recipe.model.name not in BUNDLED:  # A rank skips Python's exit, which flushes a user's files.
        gc.unfreeze()
        flush_files()
    world.close()
