"""What counts as frozen: the launcher's verdicts on a made-up clock, and the heartbeats of a real process."""

import json
import subprocess
import sys

import pytest

from mgpu.cluster.watchdog import Watchdog

LIMIT = 10


def verdict(states, seconds=1000, training=True):
    """When the watchdog objects to ranks that stay in these states, and how. None is a silent rank."""
    dog = Watchdog(len(states), LIMIT)
    for second in range(seconds):
        for rank, state in enumerate(states):
            if state or not second:
                dog.hear({"rank": rank, "state": state if second else "moving", "stack": f"stack {rank}"})
        if lost := dog.check(1.0, training):
            return second, lost
    return None, None


@pytest.mark.parametrize(
    ("states", "when", "ranks", "words"),
    [
        (["waiting", None, "waiting"], LIMIT, [1], "Rank 1 is frozen"),
        (["moving", None, None], LIMIT, [1, 2], "Ranks 1, 2 are frozen"),
        (["waiting", "blocked"], LIMIT, [1], "did nothing"),
        (["waiting", "waiting"], 5 * LIMIT, [], "link between them is dead"),
        (["waiting", "working"], 30 * LIMIT, [1], "got no further"),
    ],
)
def test_every_standstill_ends_and_names_its_cause(states, when, ranks, words):
    second, lost = verdict(states)
    assert (second, lost.ranks) == (when, ranks)
    assert words in str(lost) and str(lost).endswith(f"stack {[*ranks, 0][0]}")


def test_slow_work_is_left_alone():
    assert verdict(["moving", "waiting"]) == (None, None)
    assert verdict(["waiting", None], seconds=4 * LIMIT, training=False) == (None, None)


def test_a_rank_that_waits_silently_in_the_start_of_mpi_is_not_blamed():
    dog = Watchdog(2, LIMIT)
    dog.hear({"rank": 0, "state": "joining", "stack": ""})
    for _ in range(10 * LIMIT):
        dog.hear({"rank": 1, "state": "working", "stack": ""})
        assert dog.check(1.0, training=False) is None
    assert next(filter(None, (dog.check(1.0, training=False) for _ in range(6 * LIMIT)))).ranks == [1]


def test_a_suspended_launcher_blames_no_rank():
    dog = Watchdog(1, LIMIT)
    dog.hear({"rank": 0, "state": "moving", "stack": ""})
    assert dog.check(1e6, training=True) is None


RANK = """
import json, subprocess, sys, threading, zlib
from mgpu.worker.heartbeat import Heartbeat

def report(kind, **facts):
    heard.append(facts)
    # A busy machine may starve a thread for some heartbeats, so this waits for the state, within reason.
    if not done.is_set() and len(heard) > 2 and (facts["state"] == wanted or len(heard) > 1000):
        print(json.dumps(facts), flush=True)
        done.set()

def blocked(): done.wait()
def working():
    while not done.is_set(): zlib.crc32(bytes(1 << 22))
def waiting(): exec(compile("done.wait()", "mgpu/comm/world.py", "exec"))
def resting():
    with heartbeat.patient(): done.wait()
def scoring():
    with heartbeat.patient(), subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
        done.wait()
        child.kill()

heard, done = [], threading.Event()
done.set()
heartbeat = Heartbeat(report, 0, 0.1)
for act, wanted in zip((blocked, working, waiting, resting, scoring), sys.argv[1:]):
    heard.clear(), done.clear()
    act()
"""


def test_a_heartbeat_tells_work_from_waiting_and_from_nothing():
    states = ["blocked", "working", "waiting", "working", "moving"]
    output = subprocess.check_output([sys.executable, "-c", RANK, *states], timeout=900)
    heard = [json.loads(line) for line in output.splitlines()]
    assert [heartbeat["state"] for heartbeat in heard] == states
    assert "in blocked" in heard[0]["stack"]
