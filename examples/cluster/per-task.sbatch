#!/bin/bash
# sbatch examples/cluster/per-task.sbatch RECIPE [options of mgpu launch]
#
# srun starts mgpu once for each task, as a container plugin needs it. The tasks still make one run.
#SBATCH --job-name=mgpu
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -e
# Load modules and activate mgpu's environment here, unless it is active where you call sbatch.

exec srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" mgpu launch "${@:-nematus_wmt17}"
