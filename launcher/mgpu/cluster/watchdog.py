"""Decides from the ranks' heartbeats whether a job is frozen, and which rank is the cause."""

import os
from typing import Any

from mgpu.errors import InputError, MgpuError
from mgpu.worker.job import HANG_SECONDS

_VARIABLE = "MGPU_HANG_SECONDS"
_SLOW, _BUSY = 5, 30
"""Multiples of the limit: for starting and for a transfer, and for computing without a result."""


class Lost(MgpuError):
    """The job ended for a cause that a restart may cure."""

    def __init__(self, message: str, ranks: list[int], tries: int = 3) -> None:
        super().__init__(message)
        self.ranks = ranks
        """The ranks at fault, if they are known."""
        self.tries = tries
        """The restarts that it is worth, in a row that reaches no newer checkpoint."""


def hang_seconds() -> int:
    text = os.environ.get(_VARIABLE, str(HANG_SECONDS))
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"{_VARIABLE} is {text!r}. Set it to a whole number of seconds, from 1.")
    return int(text)


class Watchdog:
    """Remembers when each rank last spoke, worked and got further."""

    def __init__(self, ranks: int, limit: float) -> None:
        self._limit, self._now, self._moved, self._worked = limit, 0.0, 0.0, 0.0
        self._heard = [0.0] * ranks
        self.heartbeats: dict[int, dict[str, Any]] = {}
        """The latest heartbeat of each rank."""

    def hear(self, heartbeat: dict[str, Any]) -> None:
        if not self.heartbeats:
            self._heard, self._moved, self._worked = [self._now] * len(self._heard), self._now, self._now
        self.heartbeats[heartbeat["rank"]], self._heard[heartbeat["rank"]] = heartbeat, self._now
        if heartbeat["state"] == "moving":
            self._moved = self._now
        if heartbeat["state"] in ("moving", "working"):
            self._worked = self._now

    def check(self, elapsed: float, training: bool) -> Lost | None:
        """A long gap between calls counts as a second: the launcher itself was suspended, and deaf."""
        self._now += min(elapsed, 1.0)
        # Loading a library silences a rank, for as long as the file system takes.
        limit = self._limit * (1 if training else _SLOW if self.heartbeats else _BUSY)
        states = {rank: heartbeat["state"] for rank, heartbeat in sorted(self.heartbeats.items())}
        own = [rank for rank, state in states.items() if state not in ("waiting", "joining")]
        quiet = {rank: self._now - heard for rank, heard in enumerate(self._heard)}
        # Joining ranks are silent for as long as another keeps them waiting.
        suspects = {rank: x for rank, x in quiet.items() if states.get(rank) != "joining"}
        all_waiting = not own and len(states) == len(quiet)
        if all_waiting and self._now - self._worked > limit:
            suspects = quiet
        if max(suspects.values(), default=0) > limit:
            silent = [rank for rank, seconds in suspects.items() if seconds > limit / 2]
            return self._lost(silent, f"gave no sign of life for {limit:g} s", tries=3)
        blocked = [rank for rank in own if states[rank] == "blocked"]
        if blocked and self._now - self._worked > limit:
            return self._lost(blocked, f"did nothing for {limit:g} s", tries=1)
        if own and self._now - self._moved > (longest := self._limit * _BUSY):
            return self._lost(own, f"got no further in {longest:g} s", tries=1)
        if all_waiting and self._now - self._worked > (longest := self._limit * _SLOW):
            return Lost(
                f"All ranks waited for each other for {longest:g} s, so a link between them is dead. "
                f"{self._advice(min(self.heartbeats))}",
                [],
            )
        return None

    def _lost(self, ranks: list[int], symptom: str, tries: int) -> Lost:
        who = f"Ranks {', '.join(map(str, ranks))} are" if len(ranks) > 1 else f"Rank {ranks[0]} is"
        return Lost(f"{who} frozen, and {symptom}. {self._advice(ranks[0])}", ranks, tries)

    def _advice(self, rank: int) -> str:
        latest = self.heartbeats.get(rank)
        stack = f"\nRank {rank} was last seen in\n{latest['stack']}" if latest else ""
        return f"To wait longer, raise {_VARIABLE} from {self._limit:g}.{stack}"
