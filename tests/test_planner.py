import json
import re
from dataclasses import replace

import numpy as np
import pytest

from helpers import TESTS, TINY_LM, mgpu, planner, records, sets, write_corpus
from mgpu.errors import InputError
from mgpu.plan.search import _balanced
from mgpu.units import GIB, MIB

TRANSFORMER = str(TESTS.parent / "examples" / "transformer" / "recipe.yaml")
WMT17 = ["nematus_wmt17", *sets("train.precision=float32")]


def test_wmt17_on_eight_k80s_gives_all_of_them_work():
    plan = json.loads(mgpu("plan", "--instance", "p2.8xlarge", "--json", *WMT17).stdout)
    assert plan["parameters"] == 147_928_137 - 18_432  # Less the encoder's biases that are never used.
    assert plan["fits"] and plan["extrapolated"] and plan["gain"] > 1
    assert plan["layout"]["data"] * plan["layout"]["stages"] == len(plan["peak_bytes"]) == 8
    assert 0 < min(plan["peak_bytes"]) <= max(plan["peak_bytes"]) < 11_330_676_327
    shown = " ".join(mgpu("plan", "--instance", "p2.8xlarge", *WMT17).stdout.split())
    for words in (
        "extrapolated",
        "decoder",
        "activations",
        "target_embedding/rows",
        "slower",
        "latency",
        "CUDA 12",
    ):
        assert words in shown


def test_a_users_own_instance_and_absent_gpus(tmp_path):
    (tmp_path / "lab.yaml").write_text(
        "{gpus: 3, gpu: X, memory: 8G, tflops: [9, null, null], memory_gbps: 400, link_gbps: 8}"
    )
    for devices in (["--instance", tmp_path / "lab.yaml"], ["--gpus", 3, "--memory", "5.25GiB"]):
        plan = json.loads(mgpu("plan", *devices, "--layout", "data=3", "--json", *WMT17).stdout)
        assert (len(plan["peak_bytes"]), plan["memory_limit"], plan["extrapolated"]) == (3, 5.25 * GIB, True)
    assert "Did you mean p4d.24xlarge?" in mgpu("plan", "--instance", "p4.24xlarge", *WMT17, status=2).stderr


def test_tighter_caps_give_leaner_plans_that_respect_pins():
    overrides = ["train.precision=float32", "parallel.stages=1"]
    plans = [planner("nematus_wmt17", overrides, 2, int(cap * GIB)).plan() for cap in (9, 2.2, 1.7)]
    assert all(
        plan.fits and max(plan.peak_bytes) < plan.memory_limit and plan.layout.data == 2 for plan in plans
    )
    assert plans[0].step_seconds < plans[1].step_seconds < plans[2].step_seconds
    leaner = planner("nematus_wmt17", overrides, 2, 9 * GIB).tighter(plans[0])
    assert leaner.needed_bytes < 0.9 * plans[0].needed_bytes and leaner.layout.stages == 1


def test_a_model_far_larger_than_this_machine_is_planned_without_being_built():
    huge = sets("model.state_size=32768", "model.num_layers=4", "model.vocab_size=1000000")
    plan = json.loads(mgpu("plan", "lstm_lm", *huge, "--gpus", 64, "--memory", "200GiB", "--json").stdout)
    assert plan["parameters"] > 60e9 and plan["fits"] and plan["layout"]["vocab"] > 1


DEEP = ["model.width=512", "model.depth=8", "train.precision=float32"]
"""Its weights take 96 MiB, and four times that with their gradients and Adam's moments."""


def test_weights_are_sharded_and_the_optimizer_offloaded_only_as_memory_runs_short():
    def storage(devices, mib, *pins):
        plan = planner(TRANSFORMER, [*DEEP, "parallel.stages=1", *pins], devices, mib * MIB).plan()
        return plan.shard, plan.offload, plan.fits

    assert storage(1, 2048) == storage(4, 2048) == ("optimizer", "none", True)
    assert storage(1, 320) == ("optimizer", "optimizer", True)
    assert storage(1, 320, "parallel.offload=none") == ("optimizer", "none", False)
    assert storage(4, 240, "parallel.offload=none") == ("weights", "none", True)


def test_nothing_is_offloaded_to_a_host_without_room_for_it():
    roomy = planner(TRANSFORMER, DEEP, 1, 320 * MIB)
    assert roomy.plan().fits
    assert not roomy.on(replace(roomy.hardware, host_memory=400 * MIB)).plan().fits


def test_more_devices_are_proposed_only_where_they_would_help():
    weighty = planner(TRANSFORMER, [*DEEP, "parallel.offload=none"], 1, 200 * MIB).plan()
    assert any("--cpus" in remedy for remedy in weighty.remedies)
    # One example's activations in one block are too large, and no layout divides those.
    long = planner(TRANSFORMER, [*DEEP, "data.length=4096"], 1, 200 * MIB).plan()
    assert not long.fits and not any("--cpus" in remedy for remedy in long.remedies)


def test_when_nothing_fits_each_remedy_does():
    model = ["lstm_lm", *sets("model.embedding_size=1024", "train.precision=float32")]
    message = mgpu("launch", *model, "--cpus", 1, "--memory", "640MiB", status=2).stderr
    assert "output_projection/rows" in message and "the instance g" in message
    ranks, override = re.search(r"--cpus (\d+)", message)[1], re.search(r"--set (model\S+)", message)[1]
    memory = re.search(r"([\d.]+ [MG]iB) of memory", message)[1]
    for remedy in (
        ["--cpus", ranks, "--memory", "640MiB"],
        ["--memory", memory],
        ["--memory", "640MiB", "--set", override],
    ):
        assert json.loads(mgpu("plan", *model, *remedy, "--json").stdout)["fits"]


@pytest.mark.parametrize(
    ("ranks", "pins", "message"),
    [
        (6, ["stages=6"], r"(?s)only 4 blocks.*data=2,stages=3,vocab=1"),
        (4, ["data=3"], r"(?s)must be the device count, 4.*data=4,stages=1"),
        (4, ["data=4", "vocab=3"], r"(?s)vocab must divide data.*data=4,stages=1,vocab=4"),
    ],
)
def test_an_impossible_layout_lists_the_nearest(ranks, pins, message):
    with pytest.raises(InputError, match=message):
        planner("lstm_lm", [*TINY_LM, *(f"parallel.{pin}" for pin in pins)], ranks).plan()


def test_stages_are_cut_by_cost():
    assert _balanced(np.array([1.0, 1, 1, 1, 4]), 2) == (0, 4)
    assert _balanced(np.array([9.0, 1, 1, 1, 1, 1]), 3) in [(0, 1, 3), (0, 1, 4)]


def test_one_long_example_in_the_validation_set_is_tried_before_the_first_update(tmp_path):
    train, valid = (
        write_corpus(tmp_path / "train", [4] * 64),
        write_corpus(tmp_path / "valid", [4] * 31 + [3000]),
    )
    keys = [
        f"data.train={train}",
        "data.maxlen=3000",
        "train.batch_size=32",
        "train.validate_every=2",
        "train.samples=0",
    ]
    recipe = ["demo", *sets(*keys, f"data.valid={valid}", "parallel.xla=none", "train.precision=float32")]
    pinned = ["--layout", "microbatches=1", "--memory", "128MiB"]
    result = mgpu("launch", *recipe, *pinned, "--steps", 2, "--out", tmp_path / "run")
    assert "out of memory" not in result.stderr and len(records(tmp_path / "run", "valid_loss")) == 1
    for_training = json.loads((tmp_path / "run" / "plan.json").read_text())["peak_bytes"][0]
    assert records(tmp_path / "run")[0]["peak_bytes"][0] > 1.5 * for_training


def test_a_shorter_maximum_length_is_offered_when_it_would_fit():
    plan = planner(
        "lstm_lm", [*TINY_LM, "data.seq_length=2000", "model.state_size=512"], memory=128 * MIB
    ).plan()
    (override,) = (remedy.split()[-1] for remedy in plan.remedies if "shorter" in remedy)
    assert not plan.fits
    assert planner("lstm_lm", [*TINY_LM, override, "model.state_size=512"], memory=128 * MIB).plan().fits


def test_one_long_validation_pair_cuts_only_validation_smaller(tmp_path):
    """`mgpu evaluate` makes other batches, and must find the same loss."""
    keys = [f"data.train={write_corpus(tmp_path / 'train', [9] * 64)}", "data.maxlen=400", "train.samples=0"]
    keys += ["train.batch_size=64", "train.precision=float32", "parallel.xla=none", "train.validate_every=1"]
    keys += ["train.learning_rate=1e-12", "train.min_learning_rate=0"]
    short, long = (
        [*keys, f"data.valid={write_corpus(tmp_path / name, lengths)}"]
        for name, lengths in (("short", [9] * 20), ("long", [9] * 20 + [390]))
    )
    cap = 2 * planner("demo", short).plan().needed_bytes
    plans = [planner("demo", overrides, memory=cap).plan() for overrides in (short, long)]
    assert plans[0].layout == plans[1].layout and plans[1].layout.microbatches == 1
    assert plans[0].peak_bytes == plans[1].peak_bytes

    run = tmp_path / "run"
    said = mgpu(
        "launch", "demo", *sets(*long), "--memory", f"{cap // MIB}MiB", "--steps", 1, "--out", run
    ).stderr
    assert "out of memory" not in said
    expected = json.loads(mgpu("evaluate", run, "--json").stdout)["loss"]
    assert records(run, "valid_loss")[0]["valid_loss"] == pytest.approx(expected, rel=1e-5)
