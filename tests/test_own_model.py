"""A user's own model in a recipe. `test_equality.py` runs the example under every layout."""

import shutil

import pytest

from helpers import TESTS, mgpu

NOISY = {
    "layers.Dropout(0.1)(x, training=True)": "changes a variable",
    "x + __import__('tensorflow').random.normal([16], dtype=x.dtype)": "Draw with mgpu.layers.noise",
}


@pytest.mark.parametrize("expression", NOISY)
def test_a_block_whose_noise_would_not_follow_the_example_is_refused(tmp_path, expression):
    source = shutil.copytree(TESTS.parent / "examples" / "transformer", tmp_path / "own") / "transformer.py"
    source.write_text(source.read_text().replace("x = sum(inputs)", f"x = sum(inputs); x = {expression}"))
    small = ["--set", "model.width=16", "--set", "model.depth=1"]
    assert NOISY[expression] in mgpu("plan", source.with_name("recipe.yaml"), *small, status=2).stderr
