"""Schedules as data: order, deadlock and peak activations."""

import itertools
import random
import subprocess
import sys

import pytest

from mgpu.engine.layout import Cost
from mgpu.engine.schedule import duration, forward_only, programs, timeline

CASES = list(itertools.product([1, 2, 3, 5], [1, 2, 3, 8], [False, True]))
_CHANCE = random.Random(0)
CASES += [(_CHANCE.randint(2, 8), _CHANCE.randint(1, 20), _CHANCE.random() < 0.5) for _ in range(12)]
cases = pytest.mark.parametrize(("stages", "micros", "along_time"), CASES)


def samples(stages, micros, along_time):
    chance = random.Random(stages * 100 + micros)
    for _ in range(20):
        costs = tuple(
            Cost(*(chance.choice([0, 1, chance.random() * 9]) for _ in range(3))) for _ in range(stages)
        )
        yield programs(costs, micros, along_time)


def passes(program):
    computing = (step for step in program if not step.towards)
    return [(action, step.micro) for step in computing for action in step.action.split("+")]


def finishes(all_programs):
    """Nothing is buffered, and a transfer blocks its stage until the peer is at it too."""
    left = [list(program) for program in all_programs]
    while any(left):
        before = sum(map(len, left))
        for stage, program in enumerate(left):
            if program and not program[0].towards:
                program.pop(0)
            elif program and program[0].action == "send":
                peer = left[stage + program[0].towards]
                if peer and peer[0] == program[0]._replace(action="receive"):
                    del peer[0], program[0]
        if sum(map(len, left)) == before:
            return False
    return True


@cases
def test_every_pass_runs_once_after_what_it_needs(stages, micros, along_time):
    for stage, program in (
        pair for sample in samples(stages, micros, along_time) for pair in enumerate(sample)
    ):
        order = passes(program)
        for micro in range(micros):
            assert [action for action, own in order if own == micro] == ["forward", "backward", "weights"]
            steps = [(step.action.split("+")[0], step.towards) for step in program if step.micro == micro]
            first, last = stage == 0, stage == stages - 1
            expected = [("receive", 1)] * (not first) + [("forward", 0)]
            expected += (
                [("send", 1), ("receive", -1)] * (not last) + [("backward", 0)] + [("send", -1)] * (not first)
            )
            assert [step for step in steps if step[0] != "weights"] == expected
        assert [micro for action, micro in order if action == "forward"] == list(range(micros))
        assert [micro for action, micro in order if action == "backward"] == sorted(
            range(micros), reverse=along_time
        )


@cases
def test_no_deadlock_with_synchronous_transfers(stages, micros, along_time):
    for sample in samples(stages, micros, along_time):
        assert finishes(sample)
        assert finishes([forward_only(program) for program in sample])


def test_the_deadlock_check_can_fail():
    first, second = programs((Cost(1, 1, 1),) * 2, 2, False)
    assert not finishes([first, second[::-1]])


@cases
def test_a_stage_holds_no_more_micro_batches_than_there_are_stages(stages, micros, along_time):
    for program in itertools.chain.from_iterable(samples(stages, micros, along_time)):
        held = itertools.accumulate(
            {"forward": 1, "weights": -1}.get(action, 0) for action, _ in passes(program)
        )
        assert max(held) <= (micros if along_time else stages)


@pytest.mark.parametrize("stages", [2, 4])
def test_deferred_weight_gradients_shrink_the_bubble_to_a_third(stages):
    def bubble(cost):
        return duration(timeline([cost] * stages, 8, False)) - 3 * 8

    assert bubble(Cost(1, 1, 1)) == pytest.approx(stages - 1)
    assert bubble(Cost(1, 2, 0)) == pytest.approx(3 * (stages - 1))


def test_schedules_planning_and_the_commands_need_no_tensorflow():
    modules = "mgpu.engine.schedule, mgpu.cli.launch, mgpu.models.nematus.task"
    code = f"import sys, {modules}; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
