"""The published models' parameter counts."""

import math

import pytest

from mgpu.data.prepared import prepare
from mgpu.layers.tracing import bound
from mgpu.recipe.load import find, load


@pytest.mark.parametrize(
    ("recipe", "override", "count"),
    [
        ("wavenet", "model.share_skip_weights=true", 3_539_712),
        ("wavenet", "model.share_skip_weights=false", 4_129_536),
        ("musicvae_trio", "data.max_tensors_per_notesequence=1", 122_529_460),
        ("chatbot_rnn", "data.train=characters.txt", 54_267_083),
        ("deepspeech", "model.n_hidden=2048", 47_224_861),
    ],
)
def test_parameter_counts(recipe, override, count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "characters.txt").write_text("".join(map(chr, range(32, 114))) + "\n")  # 83, like scotus.
    task = load(find(recipe), [override]).task()
    with bound([], []):
        chain = task.network(prepare(task).folder).chain
    assert sum({w.path: math.prod(w.shape) for link in chain for w in link.weights}.values()) == count
