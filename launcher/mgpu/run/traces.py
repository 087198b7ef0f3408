"""The format of timeline.json and trace.json: Chrome's trace events, which Perfetto opens."""

from typing import Literal

from pydantic import BaseModel, FiniteFloat

from mgpu.comm.clock import Kind

TIMELINE, TRACE = "timeline.json", "trace.json"


class Span(BaseModel):
    name: str
    cat: Kind
    ph: Literal["X"] = "X"
    pid: int
    """The rank."""
    tid: int = 0
    ts: FiniteFloat
    dur: FiniteFloat
    """Both in microseconds."""


class Label(BaseModel):
    name: Literal["process_name"] = "process_name"
    ph: Literal["M"] = "M"
    pid: int
    args: dict[str, str]


class Trace(BaseModel):
    traceEvents: list[Span | Label]
    step: int
    """The last one that it shows."""
    seconds: list[dict[Kind, FiniteFloat]]
    """Each rank's, over the steps of this launch but the first."""
