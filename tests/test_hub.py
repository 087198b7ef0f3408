"""KerasHub's layers and models, with random weights, against plain Python."""

import re
from importlib.metadata import version
from importlib.util import find_spec

import pytest

from scripting import assert_as_in_python

pytestmark = pytest.mark.skipif(
    not (find_spec("keras_hub") and version("keras").startswith("3.15.")), reason="needs the hub extra"
)


SHARDED = "--layout data={0},stages=1 --cpus {0} --set parallel.shard=weights"


@pytest.mark.parametrize(
    "flags",
    [
        f"{SHARDED.format(2)} --set parallel.microbatches=2 --set parallel.recompute=attention",
        pytest.param(f"{SHARDED.format(4)} --set parallel.offload=none", marks=pytest.mark.matrix),
        pytest.param("--cpus 1 --set parallel.offload=optimizer", marks=pytest.mark.matrix),
        pytest.param("--cpus 2 --layout stages=2,microbatches=2", marks=pytest.mark.matrix),
    ],
)
def test_hub_models_train_on_the_engine_as_in_python(tmp_path, flags):
    notes = assert_as_in_python(tmp_path, flags, "hub_models", "modes")
    for name in ("encoder", "bert", "modes"):
        assert f"{name} trains with data=" in notes
    for name in ("gpt2", "gemma", "llama"):
        assert re.search(f"{name} trains with data=.*loss in chunks", notes)
    assert "whole batch" not in notes and "host's processor" not in notes
