"""Where a rank's time goes. Free of TensorFlow."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Kind = Literal["compute", "communication", "input", "idle"]
"""Idle is waiting for another rank's work, and communication for a transfer of this rank's own."""


class Clock:
    """Adds up how long a rank waits, and can record each span of a step."""

    def __init__(self) -> None:
        self.waits = Counter[Kind]()
        """Seconds of each kind but compute."""
        self.spans: list[tuple[Kind, str, float, float]] | None = None
        """If this is a list, it gets each span's kind, name, start and end."""

    @contextmanager
    def span(self, kind: Kind, name: str = "") -> Iterator[None]:
        """Waits may lie inside a span of compute."""
        start = time.perf_counter()
        yield
        end = time.perf_counter()
        if kind != "compute":
            self.waits.update({kind: end - start})
        if self.spans is not None:
            self.spans.append((kind, name or kind, start, end))
