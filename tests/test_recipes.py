import contextlib
import os
import random
import re
import subprocess
import sys

import pytest

from helpers import TESTS, mgpu, write_corpus
from mgpu.cli.options import layout_overrides
from mgpu.engine.layout import Layout
from mgpu.errors import InputError
from mgpu.recipe.load import SHIPPED, find, load, to_yaml
from mgpu.units import parse_size


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_load_say_that_their_data_is_a_sample_and_are_documented(path, tmp_path):
    recipe = load(find(path.stem))
    assert re.search(r"sample.*data\.train", path.read_text().splitlines()[0])
    (tmp_path / "resolved.yaml").write_text(to_yaml(recipe.sections()))
    assert load(tmp_path / "resolved.yaml") == recipe
    manual = "".join((TESTS.parent / "docs" / page).read_text() for page in ("recipes.md", "models.md"))
    assert [
        key for section in recipe.sections().values() for key in section if f"`{key}`" not in manual
    ] == []


def test_paths_are_relative_to_their_own_file_or_the_working_directory(tmp_path, monkeypatch):
    write_corpus(tmp_path / "base", [3])
    write_corpus(tmp_path / "here", [3])
    (tmp_path / "base" / "base.yaml").write_text("extends: demo\ndata: {train: [source, target]}")
    (tmp_path / "mine.yaml").write_bytes(
        "\ufeffextends: base/base.yaml\r\ntrain:\r\n  learning_rate: 1e-4".encode()
    )
    monkeypatch.chdir(tmp_path / "here")
    recipe = load(tmp_path / "mine.yaml", ["data.valid=[source, target]"])
    assert recipe.data.train[0] == tmp_path / "base" / "source"
    assert recipe.data.valid[1] == tmp_path / "here" / "target"
    assert (recipe.train.learning_rate, recipe.model.state_size) == (1e-4, 64)


OWN = """
from mgpu.models.lstm_lm.task import Data, LstmLm, Model

print("imported from", __file__)

class Own(LstmLm):
    def store(self, folder, split, files):
        return "{note}"

def build(model: Model, data: Data):
    return Own(model, data)
"""
READER = """
import sys, pathlib
from mgpu.data.prepared import prepare
from mgpu.recipe.load import load, to_yaml

recipe = load(pathlib.Path(sys.argv[1]), sys.argv[2:])
print(prepare(recipe.task()).notes)
pathlib.Path("stored.yaml").write_text(to_yaml(recipe.sections()))
"""


def test_a_users_module_is_found_beside_the_recipe_that_names_it(tmp_path):
    for place in ("beside", "here", "path"):
        (tmp_path / place).mkdir()
        (tmp_path / place / "mine.py").write_text(OWN.format(note=f"{place}'s data"))
    (tmp_path / "beside" / "base.yaml").write_text("extends: lstm_lm\nmodel: {name: 'mine:build'}")
    (tmp_path / "child.yaml").write_text("extends: beside/base.yaml")

    def read(*arguments, **variables):
        command = [sys.executable, "-P", "-c", READER, *arguments]
        return subprocess.check_output(command, cwd=tmp_path / "here", env=os.environ | variables, text=True)

    assert "beside's data" in read("../child.yaml")
    assert "beside's data" in read("stored.yaml")  # As a rank reads it.
    assert "here's data" in read("../child.yaml", "model.name=mine:build")
    path = f"{tmp_path / 'path'}{os.pathsep}{os.environ['PYTHONPATH']}"
    assert "path's data" in read("../child.yaml", PYTHONPATH=path)


def test_a_bundled_model_imports_from_no_folder(tmp_path):
    before = list(sys.path)
    load(find("demo"), [f"model.import_from={tmp_path}"]).task()
    assert sys.path == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {name: 'nowhere:build'}", "No module named 'nowhere'.* and then in /"),
        ("model: {name: 'json:loads'}", "an argument `model` that is annotated"),
        ("extends: demo\ntrain:\n  seed: 1\n  seed: 2", "line 4.*duplicate key"),
        ("extends: recipe.yaml", "extends itself"),
        ("extends: demo\ntrian: {}", "Did you mean train"),
        ("extends: demo\ntrain: 3", "key: value"),
        ("extends: demo\ntrain: {batch_size: true}", "train.batch_size: should be a number"),
        ("extends: demo\ntrain: {sed: 1, batch_size: 0}", r"(?s)train\.seed.*train\.batch_size"),
        ("model: {name: nematos}", "Did you mean nematus"),
        ("extends: demo\ndata: {train: [a, b, c]}", r"\[SOURCE, TARGET\]"),
        ("", "YAML mapping"),
        ("a: [", "not valid YAML"),
        ("extends: demo\n# café", "line 2 is not UTF-8"),
        ("extends: demo\ntrain: {init_from: 2024-13-01}", "month must be .* Quote it"),
        ("extends: demo\ntrain: {init_from: 2024}", "Put quotes around"),
        ("extends: [demo, lstm_lm]", "should name one recipe"),
        ("extends: lstm_lm\ndata: {train: /dev/null}", "is a pipe or a device"),
        ("#" * (1 << 20) + "\n", "over 1 MiB"),
        ("a: " + "[" * 9999, "nested over 20 levels"),
        ("a: &a [*a]", "limit of 10,000"),
        (
            "a: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)),
            "line 13 passes",
        ),
        (f"a: &a {'x' * 9999}\nb: [{'*a, ' * 200}]", "line 2 passes"),
    ],
    ids=lambda value: value[:40],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text, encoding="latin-1")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "recipe.yaml")


def test_aliases_work_and_a_chain_of_bases_is_bounded(tmp_path):
    (tmp_path / "1.yaml").write_text("extends: demo\nmodel: {state_size: &wide 1e2, embedding_size: *wide}")
    for number in range(2, 22):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number - 1}.yaml")
    assert load(tmp_path / "20.yaml").model.embedding_size == 100
    with pytest.raises(InputError, match=r"21\.yaml extends a chain of over 20"):
        load(tmp_path / "21.yaml")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("11GiB", 11 << 30),
        ("11G", 11 << 30),
        ("11Gi", 11 << 30),
        ("33554432", 32 << 20),
        ("11 GB", 11 * 10**9),
        ("1.5gib", 3 << 29),
        ("64m", 64 << 20),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["11", "11,5G", "2G,4G", "11 GB each", "G", "-1G", "9" * 400])
def test_bad_sizes(text):
    with pytest.raises(InputError, match="like 11GiB"):
        parse_size(text)


@pytest.mark.parametrize("seed", range(20))
def test_a_layout_means_the_same_however_it_is_typed_and_a_slip_is_refused_or_harmless(seed):
    chance, keys = random.Random(seed), ["data", "stages", "vocab", "microbatches"]
    pins = {key: chance.randint(1, 64) for key in chance.sample(keys, chance.randint(1, 4))}
    parts = [part for key, value in pins.items() for part in (key, "=", str(value), ",")]
    text = "".join(part + " " * chance.randrange(2) for part in parts[: chance.choice([-1, None])])
    assert load(find("demo"), layout_overrides(text)).parallel.model_dump(exclude_none=True) == pins
    assert set(layout_overrides(text)) <= set(layout_overrides(str(Layout(**pins))))
    for place in range(len(text) + 1):
        for slip in "=,;.-x²":
            with contextlib.suppress(InputError):
                assert layout_overrides(text[:place] + slip + text[place:]) == layout_overrides(text)


@pytest.mark.parametrize("text", ["data=2,data=2", "data", "data=0", "data=x", "stage=2"])
def test_bad_layouts(text):
    with pytest.raises(InputError, match="--layout"):
        layout_overrides(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--set", "train.batchsize=3"], "Did you mean train.batch_size?"),
        (["demo", "--set", "batch_size=3"], "Did you mean train.batch_size?"),
        (["demo", "--set", "data.train=[nowhere, long/target]"], "there is no file"),
        (["demo", "--set", "data.train=[short/source, long/target]"], "has 1 lines but"),
        (["demo", "--set", "train.init_from=short"], "holds no checkpoint"),
        (["demo", "--gpus", "8"], "--cpus 8"),
        (["demo", "--memory", "11"], "like 11GiB"),
        (["demo", "--transport", "nccl"], "Use mpi"),
        (["demo", "--out", "long"], "not an mgpu run"),
        (["recipes/dmo.yaml"], "Did you mean demo?"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_leaves_nothing(tmp_path, arguments, message):
    write_corpus(tmp_path / "short", [3])
    write_corpus(tmp_path / "long", [3, 4])
    before = set(tmp_path.rglob("*"))
    result = mgpu("launch", *arguments, status=2, cwd=tmp_path)
    assert message in result.stderr
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    assert set(tmp_path.rglob("*")) == before
