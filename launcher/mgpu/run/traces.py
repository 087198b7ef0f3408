"""The format of timeline.json and trace.json: Chrome's trace events, which Perfetto opens."""

from typing import Literal

from pydantic import BaseModel, FiniteFloat

from mgpu.comm.clock import Kind

TIMELINE, TRACE = "timeline.json", "trace.json"


class Span(BaseModel):
    """An event for a stretch of one rank's time."""

    name: str
    cat: Kind
    ph: Literal["X"] = "X"
    pid: int
    """The rank."""
    tid: int = 0
    ts: FiniteFloat
    dur: FiniteFloat
    """The start and the duration are in microseconds."""


class Label(BaseModel):
    """An event that names a rank's row."""

    name: Literal["process_name"] = "process_name"
    ph: Literal["M"] = "M"
    pid: int
    args: dict[str, str]


class Trace(BaseModel):
    """The contents of either file."""

    traceEvents: list[Span | Label]
    step: int
    """The last step that it shows."""
    seconds: list[dict[Kind, FiniteFloat]]
    """Each rank's time by kind, over the steps of this launch but the first."""
