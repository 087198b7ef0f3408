"""Failures of ranks and of the launcher, with real processes and real allocator errors."""

import json
import os
import re
import shutil
import signal
import subprocess

import numpy as np
import psutil
import pytest

import worlds
from helpers import COMMAND, TINY_LM, assert_same_tensors, eventually, losses, mgpu, records, sets, tensors
from mgpu.checkpoints import Checkpoints

FAULTY = [*TINY_LM, "model.name=faulty:Faulty", "model.num_layers=1", "parallel.xla=none"]
LAUNCH = ["launch", "lstm_lm", *sets(*FAULTY), "--cpus", "2", "--memory", "64MiB"]


def fault(tmp_path, cue):
    return {"FAULT": cue, "FAULT_MARK": str(tmp_path / "mark")}


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def running(tmp_path):
    """A launch that has begun to train, and all its descendants, one of which has left its session."""
    environment = os.environ | fault(tmp_path, "grandchild:1:2") | {"MGPU_HANG_SECONDS": "5"}
    command = [*COMMAND, *LAUNCH, "--layout", "data=2", "--out", tmp_path / "run"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            eventually(lambda: len(records(tmp_path / "run")) > 3 or launcher.poll() is not None)
            family = psutil.Process(launcher.pid).children(recursive=True)
            assert int((tmp_path / "mark1").read_text()) in [process.pid for process in family]
            yield launcher, family
        finally:
            launcher.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_launcher(running, tmp_path, number):
    launcher, family = running
    launcher.send_signal(number)
    launcher.wait(60)
    eventually(lambda: not alive(family), seconds=10)
    if number != signal.SIGKILL:
        assert launcher.returncode == 128 + number
        assert Checkpoints(tmp_path / "run" / "checkpoints").steps() == [len(records(tmp_path / "run"))]


def until(launcher, words):
    said = ""
    while words not in said:
        line = launcher.stderr.readline()
        assert line, said
        said += line
    return said


def rank(launcher, number):
    family = psutil.Process(launcher.pid).children(recursive=True)
    return next(
        p
        for p in family
        if p.environ().get("OMPI_COMM_WORLD_RANK") == str(number) and "mgpu.rank" in p.cmdline()
    )


def test_lost_ranks_are_named_and_restarted_and_no_port_is_open_to_other_hosts(running, tmp_path):
    launcher, family = running
    listening = (
        subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines() if shutil.which("ss") else []
    )
    for line in (line for line in listening if any(f"pid={process.pid}," in line for process in family)):
        assert line.split()[3].startswith("127.") or "%lo:" in line
    rank(launcher, 1).kill()
    assert "Rank 1 was killed by SIGKILL" in until(launcher, "Restarting from the start")
    until(launcher, "step 1/")
    family += psutil.Process(launcher.pid).children(recursive=True)
    rank(launcher, 0).suspend()
    said = until(launcher, "Restarting")
    assert "Rank 0 is frozen" in said and "MainThread:\n  File" in said
    until(launcher, "tokens/s")
    rank(launcher, 1).terminate()
    assert "SIGTERM" in until(launcher, "Restarting from the checkpoint")
    assert not alive(family)


def test_an_error_on_a_rank_with_a_live_thread_ends_the_run_and_is_shown_once(tmp_path):
    environment = os.environ | fault(tmp_path, "raise:1:3")
    result = mgpu(*LAUNCH, "--layout", "data=2", "--out", tmp_path / "run", env=environment, status=1)
    assert result.stderr.count("the disk ate my batch") == 1
    assert "Rank 1 failed with ValueError" in result.stderr
    assert "Traceback" in (tmp_path / "run" / "logs" / "rank-1.log").read_text()
    assert not psutil.pid_exists(int((tmp_path / "mark1").read_text()))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    case = {"recipe": "lstm_lm", "overrides": FAULTY, "steps": 8, "validate": 9}
    return worlds.train(tmp_path_factory.mktemp("undisturbed"), 1, [case])[0]


# Of two stages, only the one that holds the saboteur can fail.
@pytest.mark.parametrize(("layout", "ranks"), [("data=2,vocab=1", "1"), ("stages=2,microbatches=2", "0,1")])
def test_one_rank_running_out_of_memory_in_the_backward_pass_costs_no_step(
    undisturbed, tmp_path, layout, ranks
):
    run, environment = tmp_path / "run", os.environ | fault(tmp_path, f"memory:{ranks}:5")
    result = mgpu(
        *LAUNCH, *sets("parallel.split=rows"), "--layout", layout, "--steps", 8, "--out", run, env=environment
    )
    (number,) = re.findall(r"Rank (\d) ran out of memory.*Going on", result.stderr)
    assert "OOM when allocating tensor" in (run / "logs" / f"rank-{number}.log").read_text()
    assert Checkpoints(run / "checkpoints").steps()[0] in (2, 4, 5)
    np.testing.assert_allclose(losses(run), [step["loss"] for step in undisturbed["steps"]], rtol=1e-5)
    assert_same_tensors(tensors(run / "checkpoints" / "step-8"), tensors(undisturbed["out"] / "step-8"))
    assert json.loads((run / "plan.json").read_text())["memory_limit"] == 64 << 20


def test_all_ranks_skip_a_step_that_overflows_float16_on_one(undisturbed, tmp_path):
    overrides = [
        *FAULTY,
        "train.precision=float16",
        "parallel.data=2",
        "parallel.vocab=1",
        "parallel.microbatches=1",
    ]
    case = {"recipe": "lstm_lm", "overrides": overrides, "steps": 8, "validate": 9}
    (result,) = worlds.train(tmp_path / "world", 2, [case], **fault(tmp_path, "overflow:1:3"))
    assert [step["norm"] is None for step in result["steps"]] == [False] * 3 + [True] + [False] * 4
    assert result["updates"] == [[7, 2**11]] * 2
    assert all(np.isfinite(weight).all() for weight in tensors(result["out"] / "step-8").values())
    for ours, exact in zip(result["steps"][:3], undisturbed["steps"], strict=False):
        assert (ours["loss"], ours["norm"]) == pytest.approx((exact["loss"], exact["norm"]), rel=5e-3)
