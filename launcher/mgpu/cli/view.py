"""What the user sees of a run: one live panel on a terminal, and plain lines anywhere else."""

import time
from collections import deque
from datetime import timedelta
from typing import Any, Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from mgpu.cli.console import messages, results, say
from mgpu.units import size
from mgpu.worker.job import Device

_COMPILING = "Compiling for batch shape {} of {}. Later launches load it from the cache."
_LINE_SECONDS = 5
"""This long passes between two plain lines."""


class View:
    """Shows the events of a running job to the user."""

    def __init__(self, devices: list[Device], seen: set[str]) -> None:
        """Adds the kind of each event to `seen`."""
        self._devices, self._seen = devices, seen
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)
        self._last, self._printed = 0, -float("inf")
        self._panel: RenderableType = Spinner("dots", "Building the model and trying the largest batch")
        self._live = Live(
            console=messages, get_renderable=lambda: self._panel, redirect_stdout=results.is_terminal
        )

    def __enter__(self) -> Self:
        if messages.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._recent:
            self._panel = ""
        self._live.stop()

    def show(self, event: dict[str, Any]) -> None:
        self._seen.add(event["kind"])
        match event["kind"]:
            case "compiling":
                text = _COMPILING.format(event["done"] + 1, event["total"])
                if messages.is_terminal:
                    self._panel = Spinner("dots", text)
                else:
                    say(text)
            case "training":
                self._last = event["last"]
            case "validation":
                scores = (f"{key[6:]} {x:.4f}" for key, x in event.items() if key.startswith("valid_"))
                best = "  best" if event["best"] else ""
                say(f"step {event['step']}  validation {'  '.join(scores)}{best}")
            case "note":
                say(event["text"], "yellow")
            case "sample":
                results.print(event["text"], soft_wrap=True)
            case "step":
                self._recent.append(event)
                if messages.is_terminal:
                    self._panel = Group(self._line(), self._table())
                elif time.monotonic() - self._printed > _LINE_SECONDS or event["step"] == self._last:
                    self._printed = time.monotonic()
                    peak, busy = max(event["peak_bytes"]), min(event["busy"])
                    say(f"{self._line()}  memory {size(peak)}  busy {busy:.0%}")

    def _line(self) -> str:
        step, loss = self._recent[-1]["step"], self._recent[-1]["loss"]
        tokens, seconds = (sum(event[key] for event in self._recent) for key in ("tokens", "seconds"))
        left = timedelta(seconds=round((self._last - step) * seconds / len(self._recent)))
        return f"step {step}/{self._last}  loss {loss:.4f}  {tokens / seconds:,.0f} tokens/s  {left} left"

    def _table(self) -> Table:
        table = Table("device", "memory", "", "busy", box=None, pad_edge=False, header_style="dim")
        several = any(device.route for device in self._devices)
        for rank, device in enumerate(self._devices):
            peak = self._recent[-1]["peak_bytes"][rank]
            name = f"GPU {device.gpu[:12]}" if device.gpu else f"CPU {rank}"
            busy = sum(event["busy"][rank] for event in self._recent) / len(self._recent)
            table.add_row(
                f"{device.host} {name}" if several else name,
                ProgressBar(device.memory, peak, width=20),
                f"{size(peak)} of {size(device.memory)}",
                f"{busy:.0%}",
            )
        return table
