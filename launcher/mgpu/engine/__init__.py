"""The training step, its schedule and state, and the loop around it."""
