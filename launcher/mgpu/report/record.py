"""What a run folder holds for the report. It may be someone else's, so all of it is checked as data."""

import contextlib
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from mgpu.comm.clock import Kind
from mgpu.errors import InputError
from mgpu.plan.copies import AnyPlan
from mgpu.run.traces import TIMELINE, Trace


class _Line(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    step: int
    loss: float | None = None
    valid_loss: float | None = None
    tokens: float = 0
    rows: float | None = None
    """A script counts these in place of tokens."""
    seconds: float = 0
    peak_bytes: list[int] = []


@dataclass(frozen=True)
class Record:
    """A run's plan, losses, memory peaks and timeline."""

    name: str
    plan: AnyPlan
    is_script: bool
    training: np.ndarray
    """Rows of step, loss, tokens or rows, and seconds. A script's loss may be missing, and is then NaN."""
    validation: np.ndarray
    """Rows of step and loss."""
    peaks: list[int]
    timeline: Trace | None
    """A run from before timelines has none."""

    @classmethod
    def read(cls, run: Path) -> Self:
        if not all((run / name).is_file() for name in ("plan.json", "metrics.jsonl")):
            raise InputError(f"{run} holds no training. Name the folder that `mgpu launch` wrote.")
        steps, validations, peaks = array("d"), array("d"), list[int]()
        is_script = False
        with (run / "metrics.jsonl").open("rb") as file:
            for text in file:
                with contextlib.suppress(ValidationError):  # The last line may still be in the writing.
                    line = _Line.model_validate_json(text)
                    if line.loss is not None or line.rows is not None:
                        loss = np.nan if line.loss is None else line.loss
                        steps.extend([line.step, loss, line.rows or line.tokens, line.seconds])
                        peaks, is_script = line.peak_bytes, line.rows is not None
                    elif line.valid_loss is not None:
                        validations.extend([line.step, line.valid_loss])
        if not steps:
            raise InputError(f"{run} has not finished a step yet.")
        try:
            plan, path = (
                TypeAdapter[AnyPlan](AnyPlan).validate_json((run / "plan.json").read_bytes()),
                run / TIMELINE,
            )
            timeline = Trace.model_validate_json(path.read_bytes()) if path.is_file() else None
        except ValidationError:
            raise InputError(
                f"plan.json or {TIMELINE} in {run} is damaged. A launch writes both again."
            ) from None
        training, validation = np.reshape(steps, (-1, 4)), np.reshape(validations, (-1, 2))
        return cls(run.resolve().name, plan, is_script, training, validation, peaks, timeline)

    @property
    def unit(self) -> str:
        return "rows" if self.is_script else "tokens"

    @property
    def steady(self) -> np.ndarray:
        """The rows of `training` without the first step, which compiles."""
        return self.training[1:] if len(self.training) > 1 else self.training

    def share(self, kind: Kind) -> float:
        """The share of all devices' time that is of this kind."""
        ranks = self.timeline.seconds if self.timeline else []
        return sum(own.get(kind, 0) for own in ranks) / (sum(sum(own.values()) for own in ranks) or 1)
