"""What kernels would compute, for every process on a null GPU. Tests on CPU check the real values."""

from types import ModuleType
from typing import Any

from null_gpu.hooks import after_import


@after_import("mgpu.comm.world")
def _channels_sum_rightly(world: ModuleType) -> None:
    world._sums_are_right = lambda found, ranks: True


@after_import("mgpu.frontends.recipe.trainer")
def _steps_are_finite(trainer: ModuleType) -> None:
    read = trainer._read

    def read_ones(tensor: object) -> float | list[float]:
        found = read(tensor)  # So that its copy and its wait are counted.
        return [1.0] * len(found) if isinstance(found, list) else 1.0

    trainer._read = read_ones


@after_import("mgpu.frontends.keras.witness")
def _split_steps_agree(witness: ModuleType) -> None:
    witness._agree = lambda found, expected, roughly: True


@after_import("mgpu.frontends.keras.partition.lowering")
def _assertions_hold(lowering: ModuleType) -> None:
    lower = lowering.Step.__init__

    def lower_without_assertions(step: Any, capture: object) -> None:
        lower(step, capture)
        step.stateful = [node for node in step.stateful if node.type != "Assert"]

    lowering.Step.__init__ = lower_without_assertions
