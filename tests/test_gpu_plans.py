"""Plans for GPUs: their memory reserve, their precision and their gain."""

import json
import re
import shutil
from dataclasses import replace

import pytest

import null_gpu
from helpers import TESTS, TINY_LM, mgpu, records, sets
from mgpu.cluster import devices, pool
from mgpu.cluster.devices import Gpu
from mgpu.data.prepared import prepare
from mgpu.frontends.recipe.workload import RecipeWorkload
from mgpu.model import Task
from mgpu.plan.gpu_memory import GpuMemory
from mgpu.plan.hardware import instances, of_instance
from mgpu.plan.planner import Planner
from mgpu.recipe.load import find, load
from mgpu.units import GIB, MIB

UNTIED = ["train.precision=float32", "model.tie_embeddings=false", "model.num_layers=2"]


def planner(overrides, hardware, name="lstm_lm"):
    recipe = load(find(name), overrides)
    return Planner(RecipeWorkload(recipe, prepare(recipe.task())), hardware)


def machine(name, count):
    return replace(of_instance(instances()[name]), count=count)


def pinned(layout):
    return [*UNTIED, *(f"parallel.{pin}" for pin in layout.split(","))]


@pytest.mark.parametrize(
    ("count", "layout", "communicators"),
    [
        (1, "data=1", 0),
        (8, "data=8,vocab=1", 1),
        (8, "data=8,vocab=8", 1),
        (8, "data=8,vocab=2", 3),  # All ranks, those that share a table, and those that hold one shard.
        (3, "stages=3", 3),
        (6, "data=2,stages=3,vocab=1", 4),
    ],
)
def test_each_communicator_of_a_rank_has_its_reserve(count, layout, communicators):
    plan = planner(pinned(layout), machine("p5.48xlarge", count)).plan()
    assert plan.memory_limit == 80 * GIB - 2304 * MIB - communicators * 1600 * MIB


def test_a_layout_whose_communicators_leave_no_room_loses_to_one_with_fewer():
    tight = machine("p5.48xlarge", 4).with_gpu_memory(GpuMemory(shared=7 * GIB, per_communicator=3 * GIB))
    assert not planner(pinned("data=4,vocab=2"), tight).plan().fits
    plan = planner(UNTIED, tight).plan()
    assert plan.fits and plan.needed_bytes <= plan.memory_limit
    assert plan.memory_limit in (GIB, 4 * GIB) and (plan.layout.data, plan.layout.vocab) != (4, 2)


def test_after_nccl_ran_out_the_reserve_doubles_and_a_leaner_plan_keeps_it():
    first = planner(pinned("data=2"), machine("p4d.24xlarge", 2))
    second = first.on(first.hardware.with_larger_reserve())
    assert first.plan().memory_limit - second.plan().memory_limit == 768 * MIB
    leaner = second.tighter(second.plan())
    assert leaner.memory_limit == second.plan().memory_limit
    assert leaner.needed_bytes < second.plan().needed_bytes


def found(monkeypatch, *capabilities):
    gpus = [Gpu(str(i), f"GPU-{i}", "Unlisted", 16 * GIB, level) for i, level in enumerate(capabilities)]
    monkeypatch.setattr(devices, "visible_gpus", lambda: gpus)
    monkeypatch.setenv("NCCL_SHM_DISABLE", "1")
    return pool.assemble([], False, True, None, None)[1]


@pytest.mark.parametrize(
    ("capabilities", "name", "overrides", "expected"),
    [
        ([7.0], "lstm_lm", [], "float16"),
        ([7.5], "demo", [], "float16"),
        ([8.0, 7.0], "lstm_lm", [], "float16"),
        ([6.1], "lstm_lm", [], "float32"),
        ([8.0], "lstm_lm", [], "bfloat16"),
        ([7.0], "lstm_lm", ["train.precision=float32"], "float32"),
        ([7.0], "nematus_wmt17", [], "float32"),
        ([7.0], "demo", ["model.rnn_enc_transition_depth=4"], "float32"),
    ],
)
def test_auto_is_float16_where_it_is_fastest_and_sound(monkeypatch, capabilities, name, overrides, expected):
    recipe = load(find(name), overrides)
    assert RecipeWorkload(recipe, None).precision(found(monkeypatch, *capabilities)) == expected


def test_a_task_that_says_nothing_stays_in_float32(monkeypatch):
    recipe = load(find("lstm_lm"), [])
    monkeypatch.setattr(type(recipe.task()), "sound_in_float16", Task.sound_in_float16)
    assert RecipeWorkload(recipe, None).precision(found(monkeypatch, 7.0)) == "float32"


def test_a_poor_gain_comes_with_a_batch_size_that_delivers_what_it_promises():
    hardware = machine("p5.48xlarge", 8)
    small = planner([*UNTIED, "train.batch_size=16"], hardware).plan()
    assert small.gain < 0.6 * 8
    batch, promised = re.search(
        r"batch_size=(\d+) would use them all, for ([\d.]+)x", str(small.notes)
    ).groups()
    large = planner([*UNTIED, f"train.batch_size={batch}"], hardware).plan()
    speed = (int(batch) / large.step_seconds) / (16 / small.step_seconds)
    assert speed == pytest.approx(float(promised), rel=0.03) and speed * small.gain >= 0.8 * 8


def test_a_launch_on_two_v100s_gives_nccl_more_room_when_it_runs_out(tmp_path):
    """CUDA's 1536 MiB and the communicator's 512 are too little for this NCCL. With 1024 they are enough."""
    gpus = null_gpu.Machine(tmp_path / "gpus", gpus=2, kind="V100", communicator_mib=2300)
    keys = sets(
        *TINY_LM, "train.precision=auto", "model.num_layers=1", "parallel.xla=none", "train.samples=0"
    )
    words = ["--layout", "data=2", "--steps", 1, "--out", tmp_path / "run"]
    said = mgpu("launch", "lstm_lm", *keys, *words, env=gpus.environment()).stderr
    assert said.count("NCCL ran out of memory") == 1 and "Restarting" not in said
    plan = json.loads((tmp_path / "run" / "plan.json").read_text())
    assert (plan["memory_limit"], plan["precision"]) == ((16384 - 1536 - 1024) * MIB, "float16")
    assert len(records(tmp_path / "run")) == 1
    assert re.search(r"Predicted: [\d.]+x one device.*\n.*train.batch_size=\d+ would use them", said)


def test_a_run_that_began_in_float32_resumes_in_it_on_a_v100(tmp_path):
    shutil.copytree(TESTS / "fixtures" / "format-2", tmp_path, symlinks=True, dirs_exist_ok=True)
    environment = null_gpu.Machine(tmp_path / "gpus", kind="V100").environment()
    words = ["launch", "recipe.yaml", "--set", "train.precision=auto", "--dry-run", "--out"]
    assert ", float32," in mgpu(*words, "run", cwd=tmp_path, env=environment).stdout
    assert ", float16," in mgpu(*words, "new", cwd=tmp_path, env=environment).stdout
