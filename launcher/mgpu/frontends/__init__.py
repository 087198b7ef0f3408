"""The ways in which a model and its batches reach the engine."""
