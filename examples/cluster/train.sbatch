#!/bin/bash
# sbatch examples/cluster/train.sbatch RECIPE [options of mgpu launch]
#
# Five minutes before the time limit, or when pre-empted, the run saves and goes back into the queue.
#SBATCH --job-name=mgpu
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -e
# Load modules and activate mgpu's environment here, unless it is active where you call sbatch.

# With exec, Slurm's signals reach mgpu. It takes its nodes and GPUs from the allocation.
exec mgpu launch "${@:-nematus_wmt17}"
