"""Pipeline schedules as data: for each stage, the instructions that the executor follows.

The order is one-forward-one-backward, or all forward and then all backward in reverse when micro-batches
are ranges of time. The backward pass is split: the part that the stage before waits for runs first, and
weight gradients fill the time in which a stage would idle. A simulation with the stages' costs decides
where, and its clock gives every transfer a place in one global order, which rules out deadlock.
"""

import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from mgpu.engine.layout import Cost

Pass = Literal["forward", "backward", "weights"]


class Instruction(NamedTuple):
    """One pass or transfer that a stage runs for one micro-batch."""

    action: Literal[Pass, "backward+weights", "send", "receive"]
    micro: int
    towards: int = 0
    """For a transfer: +1 for activations, on their way to the next stage, and -1 for gradients."""


class TimedPass(NamedTuple):
    """A pass with its start and end in the simulation."""

    start: float
    end: float
    action: Pass
    micro: int


PASSES = {"forward": [0], "backward": [1], "weights": [2], "backward+weights": [1, 2]}
"""The numbers of the passes that an action runs for each link."""

_DIRECTION = {"forward": 1, "backward": -1}


def _order(stage: int, stages: int, micros: int, along_time: bool) -> deque[tuple[Pass, int]]:
    warm_up = micros if along_time else min(stages - stage - 1, micros)
    order: deque[tuple[Pass, int]] = deque(("forward", micro) for micro in range(warm_up))
    for micro in range(micros):
        if warm_up + micro < micros:
            order.append(("forward", warm_up + micro))
        order.append(("backward", micros - 1 - micro if along_time else micro))
    return order


def _simulate(
    costs: Sequence[Cost], micros: int, along_time: bool, least_gap: float
) -> list[list[TimedPass]]:
    stages = range(len(costs))
    orders = [_order(stage, len(costs), micros, along_time) for stage in stages]
    lines: list[list[TimedPass]] = [[] for _ in stages]
    deferred: list[deque[int]] = [deque() for _ in stages]
    held = [0 for _ in stages]
    limit = micros if along_time else len(costs)  # What the first stage holds without any deferral.
    ends: dict[tuple[int, Pass, int], float] = {}

    def choice(stage: int) -> tuple[float, int, Pass, int]:
        now = lines[stage][-1].end if lines[stage] else 0.0
        action, micro = orders[stage][0] if orders[stage] else ("forward", -1)
        source = stage - _DIRECTION[action]
        ready = ends.get((source, action, micro), math.inf) if source in stages or micro < 0 else now
        full = action == "forward" and held[stage] >= limit
        if deferred[stage] and (full or ready - now > least_gap * costs[stage].weights):
            return now, stage, "weights", deferred[stage][0]
        return max(now, ready), stage, action, micro

    for _ in range(3 * micros * len(costs)):
        start, stage, action, micro = min(map(choice, stages))
        (deferred if action == "weights" else orders)[stage].popleft()
        if action == "backward":
            deferred[stage].append(micro)
        held[stage] += {"forward": 1, "backward": 0, "weights": -1}[action]
        ends[stage, action, micro] = start + max(getattr(costs[stage], action), 1e-9)
        lines[stage].append(TimedPass(start, ends[stage, action, micro], action, micro))
    return lines


def duration(lines: list[list[TimedPass]]) -> float:
    return max(line[-1].end for line in lines)


def timeline(costs: Sequence[Cost], micros: int, along_time: bool) -> list[list[TimedPass]]:
    """When each stage runs each pass. Filling short gaps can delay the others, so both ways are tried."""
    return min((_simulate(costs, micros, along_time, gap) for gap in (0.0, 0.9)), key=duration)


@functools.cache
def programs(costs: tuple[Cost, ...], micros: int, along_time: bool) -> list[list[Instruction]]:
    events: list[list[tuple[tuple[float, int, int], Instruction]]] = [[] for _ in costs]
    for stage, line in enumerate(timeline(costs, micros, along_time)):
        for slot in line:
            events[stage].append(((slot.start, 1, stage), Instruction(slot.action, slot.micro)))
            towards = _DIRECTION.get(slot.action)
            if towards and 0 <= stage + towards < len(costs):
                moment = (slot.end, 0, stage)
                events[stage].append((moment, Instruction("send", slot.micro, towards)))
                events[stage + towards].append((moment, Instruction("receive", slot.micro, towards)))
    return [_joined([instruction for _, instruction in sorted(stage)]) for stage in events]


def _joined(program: list[Instruction]) -> list[Instruction]:
    """Where nothing is deferred, each block frees its activations before the next one's backward pass."""
    joined: list[Instruction] = []
    for instruction in program:
        if instruction.action == "weights" and joined[-1] == Instruction("backward", instruction.micro):
            joined[-1] = Instruction("backward+weights", instruction.micro)
        else:
            joined.append(instruction)
    return joined


def forward_only(program: list[Instruction]) -> list[Instruction]:
    return [step for step in program if step.action == "forward" or step.towards > 0]
