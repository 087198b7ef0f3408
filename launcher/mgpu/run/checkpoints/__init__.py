"""Checkpoints: their format, and the folder that holds those of a run. Free of TensorFlow."""

from mgpu.run.checkpoints.folder import CHECKPOINTED, Checkpoints
from mgpu.run.checkpoints.format import (
    CARRIED,
    FORMAT,
    WEIGHTS,
    Progress,
    Sums,
    identity,
    read_progress,
    tensor_path,
    verify,
)
