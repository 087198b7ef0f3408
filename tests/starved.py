"""For processes on null GPUs: rank 1 runs out of memory in step 3, just before it would join a sum."""

import os

from null_gpu import after_import


@after_import("mgpu.frontends.recipe.trainer")
def _starve(module):
    import tensorflow as tf

    step = module.Trainer.step

    def out_of_memory(*arguments):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    def starved_step(trainer, *arguments, **options):
        trainer.steps_taken = getattr(trainer, "steps_taken", 0) + 1
        if trainer.steps_taken == 3 and os.environ["OMPI_COMM_WORLD_RANK"] == "1":
            trainer.world.start_reduce_scatter = out_of_memory
        return step(trainer, *arguments, **options)

    module.Trainer.step = starved_step
