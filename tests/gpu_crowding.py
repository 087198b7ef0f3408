"""For a rank on a null GPU: the allocator runs out in step 3, once. Name it in `Machine(supplies=...)`."""

import os
from pathlib import Path

import null_gpu


@null_gpu.after_import("mgpu.frontends.recipe.trainer")
def _crowd(module):
    step, ballast = module.Trainer.step, []

    def crowded_step(trainer, *arguments):
        mark = Path(os.environ["NULL_GPU_FOLDER"], "crowded")
        if trainer.progress.step == 2 and trainer.world.rank == 0 and not mark.exists():
            mark.touch()
            from mgpu.comm.buffers import empty
            from mgpu.worker.job import Job

            # This leaves a step half of the memory that it needs besides the state.
            memory = module.tf.config.experimental.get_memory_info("GPU:0")
            taken = Job.from_environment().devices[0].memory - (memory["peak"] + memory["current"]) // 2
            ballast.append(empty([taken // 4096, 1024], module.tf.float32))
        return step(trainer, *arguments)

    module.Trainer.step = crowded_step
