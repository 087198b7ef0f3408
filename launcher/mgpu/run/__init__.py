"""The run folder and what it holds: checkpoints, tensor files, metrics and traces."""
