"""The plan of a script's step that needs no planner, because each device has the whole model."""

from typing import Literal

from pydantic import BaseModel

from mgpu.plan.report import Report
from mgpu.units import size


class Copies(BaseModel):
    """As `mgpu plan` shows it and plan.json stores it."""

    way: Literal["whole copies"] = "whole copies"
    description: str
    """How the model trains, as words that follow its name."""
    parameters: int
    peak_bytes: list[int]
    """For each rank, a rough estimate from the shapes in the traced step."""
    memory_limit: int
    fits: bool
    """Whether a device has room for the weights and the optimizer's state. The first step tells the rest."""

    def refusal(self) -> str:
        return (
            f"This does not fit in {size(self.memory_limit)} a device. It trains {self.description}, "
            f"and needs roughly {size(max(self.peak_bytes))}."
        )


AnyPlan = Report | Copies
