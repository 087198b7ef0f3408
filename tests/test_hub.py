"""KerasHub's layers and models, with random weights, against plain Python."""

from importlib.metadata import version
from importlib.util import find_spec

import pytest

from scripting import assert_as_in_python

pytestmark = pytest.mark.skipif(
    not (find_spec("keras_hub") and version("keras").startswith("3.15.")), reason="needs the hub extra"
)


def test_hub_models_train_on_the_engine_as_in_python(tmp_path):
    notes = assert_as_in_python(tmp_path, "--cpus 2 --layout microbatches=2", "hub_models", "modes")
    for name in ("encoder", "gpt2", "bert", "llama", "modes"):
        assert f"{name} trains with data=" in notes
    assert "whole batch" not in notes
