"""Hides nccl4py's package of this name."""
