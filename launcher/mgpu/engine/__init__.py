"""The training step, with its schedule, its store of weights and its sharded optimizer."""
