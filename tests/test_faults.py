"""Failures of ranks and of the launcher, with real processes and real allocator errors."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import worlds
from helpers import (
    COMMAND,
    TESTS,
    TINY_LM,
    assert_same_tensors,
    eventually,
    losses,
    mgpu,
    records,
    sets,
    tensors,
)
from mgpu.cluster import supervisor
from mgpu.data.order import training_batches
from mgpu.data.prepared import prepare
from mgpu.recipe.load import find, load
from mgpu.run.checkpoints import Checkpoints, verify

FAULTY = [*TINY_LM, "model.name=faulty:Faulty", "model.num_layers=1", "parallel.xla=none"]
LAUNCH = ["launch", "lstm_lm", *sets(*FAULTY), "--cpus", "2", "--memory", "64MiB"]
COPIES = "data=2,vocab=1,microbatches=1"
"""Faults count micro-batches, which the planner would choose by the machine's speed."""
SAVING = [*LAUNCH, *sets("train.checkpoint_every=2"), "--layout", COPIES]


def fault(tmp_path, cue):
    return {"FAULT": cue, "FAULT_MARK": str(tmp_path / "mark")}


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def running(tmp_path):
    """A launch that has begun to train, and all its descendants, one of which has left its session."""
    environment = os.environ | fault(tmp_path, "grandchild:1:2")
    command = [*COMMAND, *LAUNCH, "--layout", COPIES, "--out", tmp_path / "run"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            eventually(lambda: len(records(tmp_path / "run")) > 3 or launcher.poll() is not None)
            family = psutil.Process(launcher.pid).children(recursive=True)
            assert int((tmp_path / "mark1").read_text()) in [process.pid for process in family]
            yield launcher, family
        finally:
            launcher.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_port_is_open_to_other_hosts_and_nothing_outlives_the_launcher(running, tmp_path, number):
    """SIGTERM goes to every process, as it does from systemd or PBS."""
    launcher, family = running
    listening = (
        subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines() if shutil.which("ss") else []
    )
    for line in (line for line in listening if any(f"pid={process.pid}," in line for process in family)):
        assert line.split()[3].startswith("127.") or "%lo:" in line
    launcher.send_signal(number)
    for process in family if number == signal.SIGTERM else []:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    eventually(lambda: launcher.poll() is not None)
    eventually(lambda: not alive(family))
    if number != signal.SIGKILL:
        assert launcher.returncode == 128 + number
        assert Checkpoints(tmp_path / "run" / "checkpoints").steps() == [len(records(tmp_path / "run"))]


STILL_CLOCK = """
import sys
if "launch" in sys.orig_argv:
    import contextlib, psutil
    from mgpu.cluster.watchdog import Watchdog

    def suspended():
        with contextlib.suppress(psutil.Error):
            return any(p.status() == psutil.STATUS_STOPPED for p in psutil.Process().children(recursive=True))

    def check_while_a_rank_is_suspended(self, elapsed, training, check=Watchdog.check):
        self.unseen = getattr(self, "unseen", 0) + elapsed
        if self.unseen > 0.2:
            elapsed, self.unseen = self.unseen, 0
            return check(self, elapsed if suspended() else 0, training)

    Watchdog.check = check_while_a_rank_is_suspended
"""


def test_a_few_faults_of_the_campaign(tmp_path, monkeypatch):
    """The campaign's short limit must not take a slow machine for a frozen rank."""
    (tmp_path / "sitecustomize.py").write_text(STILL_CLOCK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    campaign = [sys.executable, TESTS.parent / "benchmarks" / "faults.py", "--faults", "3", "--seed", "146"]
    result = subprocess.run(
        [*campaign, "--runs", "1", "--layout", "stages=2,microbatches=2"], capture_output=True, text=True
    )
    assert result.returncode == 0 and "identical" in result.stdout, result.stderr


def test_only_a_second_ctrl_c_of_the_users_own_gives_up_the_checkpoint():
    watch = supervisor._Watch(dog=None)
    signals = [(signal.SIGTERM, 1), (signal.SIGINT, 5), (signal.SIGINT, 5.01), (signal.SIGINT, 7)]
    assert [watch.insists(*one) for one in signals] == [False, False, False, True]
    assert watch.signal == signal.SIGTERM


def test_an_error_on_a_rank_with_a_live_thread_ends_the_run_and_is_shown_once(tmp_path):
    environment = os.environ | fault(tmp_path, "raise:1:3")
    result = mgpu(*LAUNCH, "--layout", COPIES, "--out", tmp_path / "run", env=environment, status=1)
    assert result.stderr.count("the disk ate my batch") == 1
    assert "Rank 1 failed with ValueError" in result.stderr
    assert "Traceback" in (tmp_path / "run" / "logs" / "rank-1.log").read_text()
    assert Checkpoints(tmp_path / "run" / "checkpoints").steps() == [len(records(tmp_path / "run"))]
    assert not psutil.pid_exists(int((tmp_path / "mark1").read_text()))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    case = {"recipe": "lstm_lm", "overrides": FAULTY, "steps": 8, "validate": 9}
    return worlds.train(tmp_path_factory.mktemp("undisturbed"), 1, [case])[0]


# Of two stages, only the one that holds the saboteur can fail.
@pytest.mark.parametrize(("layout", "ranks"), [(COPIES, "1"), ("stages=2,microbatches=2", "0,1")])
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


def test_running_out_of_memory_in_validation_cuts_only_validation_smaller(undisturbed, tmp_path):
    (tmp_path / "valid").write_text("the value of a name is an object " * 30)
    keys = sets(f"data.valid={tmp_path / 'valid'}", "train.validate_every=4")
    run, environment = tmp_path / "run", os.environ | fault(tmp_path, "crowded:1:3")
    said = mgpu(*LAUNCH, *keys, "--layout", COPIES, "--steps", 8, "--out", run, env=environment).stderr
    assert (
        len(re.findall("Rank 1 ran out of memory in validation.*smaller batches for validation", said)) == 1
    )
    first, second = re.findall("Plan: .*", said)
    assert first == second and [record["step"] for record in records(run, "valid_loss")] == [4, 8]
    np.testing.assert_allclose(losses(run), [step["loss"] for step in undisturbed["steps"]], rtol=1e-5)


@pytest.fixture(scope="module")
def survivor(tmp_path_factory):
    """Rank 1 blocks in its own code, then dies in a save, and then gets SIGTERM in a slow save."""
    folder = tmp_path_factory.mktemp("survivor")
    environment = os.environ | fault(folder, "block:1:3 die:1:4 slow:1:4") | {"MGPU_HANG_SECONDS": "6"}
    command = [sys.executable, TESTS / "faulty.py", *SAVING, "--out", folder / "run"]
    result = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, timeout=1800)
    return folder / "run", result.stderr, result.returncode


def test_a_rank_that_dies_in_a_save_restarts_from_the_checkpoint_before(survivor, undisturbed):
    run, said, _ = survivor
    assert re.search(r"Rank 1 was killed by SIGKILL.*\nRestarting from the checkpoint of step 2\.", said)
    np.testing.assert_allclose(
        losses(run)[:5], [step["loss"] for step in undisturbed["steps"][:5]], rtol=1e-5
    )


def test_a_blocked_rank_is_named_with_its_stack_and_a_slow_save_is_not(survivor):
    said = survivor[1]
    assert said.count("frozen") == 1 and "Rank 1 is frozen, and did nothing" in said
    assert re.search(r'faulty\.py", line \d+ in _strikes', said)


def test_sigterm_lets_a_slow_save_complete(survivor):
    run, said, status = survivor
    step, checkpoints = len(records(run)), Checkpoints(run / "checkpoints")
    assert status == 128 + signal.SIGTERM and f"after step {step}, with a checkpoint" in said
    assert checkpoints.steps()[-1] == step and not [*checkpoints.folder.glob("partial*")]
    verify(checkpoints.path(step))


def test_a_file_that_the_model_left_open_is_flushed(survivor):
    assert (survivor[0].parent / "markdiary").read_text() == "left open"


def test_a_full_disk_harms_no_checkpoint(survivor, tmp_path):
    run = shutil.copytree(survivor[0], tmp_path / "run", symlinks=True)
    before = sorted((run / "checkpoints").iterdir())
    result = mgpu(*SAVING, "--out", run, env=os.environ | fault(tmp_path, "full:1:0"), status=1)
    assert f"Cannot write to {run / 'checkpoints'}" in result.stderr and "Restarting" not in result.stderr
    assert sorted((run / "checkpoints").iterdir()) == before
    assert Checkpoints(run / "checkpoints").set_aside_damaged() == []


def test_a_damaged_checkpoint_is_skipped_and_a_nan_gradient_reaches_no_other(survivor, tmp_path):
    run = shutil.copytree(survivor[0], tmp_path / "run", symlinks=True)
    checkpoints = Checkpoints(run / "checkpoints")
    sound, last = checkpoints.steps()
    os.truncate(checkpoints.path(last) / "adam_v.safetensors", 5000)
    result = mgpu(*SAVING, "--out", run, env=os.environ | fault(tmp_path, "nan:1:2"), status=1)
    assert (
        f"kept as damaged-step-{last}-1" in result.stderr and f"resuming after step {sound}" in result.stderr
    )
    assert f"not finite at step {sound + 3}." in result.stderr and "Restarting" not in result.stderr
    recipe = load(find("lstm_lm"), FAULTY)
    examples = recipe.task().examples(prepare(recipe.task()).folder, "train")
    batch = next(training_batches(examples, recipe.train.batch_size, recipe.train.seed, sound + 2))
    assert f"examples {', '.join(map(str, np.sort(batch) + 1))}, counting" in result.stderr
    assert checkpoints.steps() == [sound, sound + 2]
    assert all(np.isfinite(x).all() for x in tensors(checkpoints.path(sound + 2)).values())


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
