"""Keras models drawn at random, against plain Python. For more of them: `MGPU_DRAWS=200 pytest FILE`."""

import os

import pytest

from scripting import SCRIPTS, differences, launch, plain_results, results

SEEDS = range(int(os.environ.get("MGPU_DRAWS", 3)))
IN_ONE_LAUNCH = 10
FREE = ["--cpus 3", "--cpus 2"]
PINNED = ["--cpus 2 --layout stages=2,microbatches=2", "--cpus 3 --layout data=3,microbatches=2"]


@pytest.mark.parametrize("first", SEEDS[::IN_ONE_LAUNCH])
def test_drawn_models_have_the_losses_and_weights_of_plain_python(tmp_path, first):
    seeds = SEEDS[first : first + IN_ONE_LAUNCH]
    expected = plain_results(SCRIPTS / "drawn.py", *seeds)

    for flags in (FREE[first // IN_ONE_LAUNCH % len(FREE)], PINNED[first // IN_ONE_LAUNCH % len(PINNED)]):
        result = launch(tmp_path, *flags.split(), SCRIPTS / "drawn.py", "--", *seeds)
        found = results(result.stdout)
        assert list(found) == [f"draw{seed}" for seed in seeds]
        wrong = {name: errors for name in found if (errors := differences(found[name], expected[name]))}
        assert not wrong, f"{flags}\n{wrong}\n{result.stderr}"
        assert "whole batch" not in result.stderr
        assert "differs from its own" not in result.stderr
