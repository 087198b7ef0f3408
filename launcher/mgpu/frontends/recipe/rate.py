"""The learning rate at each step."""

import math

from mgpu.recipe.settings import Train


def learning_rate(train: Train, step: int, plateaus: int = 0) -> float:
    """Steps count from 1."""
    if step <= train.warmup_steps:
        return train.learning_rate * step / train.warmup_steps
    progress = (step - 1 - train.warmup_steps) / train.decay_steps
    factor = {
        "constant": 1.0,
        "exponential": train.decay_rate**progress,
        "staircase": train.decay_rate ** math.floor(progress),
        "plateau": train.decay_rate**plateaus,
        "inverse_sqrt": math.sqrt(max(train.warmup_steps, 1) / step),
        "cosine": (1 + math.cos(math.pi * min(progress, 1))) / 2,
    }[train.schedule]
    return train.min_learning_rate + (train.learning_rate - train.min_learning_rate) * factor
