"""A cached plan is used for as long as it is right, and no longer."""

import json
import os
import shutil
import sys
from dataclasses import replace

import pytest

from helpers import TESTS, TINY_LM
from mgpu.cluster import preflight
from mgpu.data.prepared import prepare
from mgpu.errors import InputError
from mgpu.frontends.recipe.workload import RecipeWorkload
from mgpu.plan.hardware import instances, of_instance
from mgpu.plan.planner import Planner
from mgpu.recipe.load import find, load, to_yaml

WIDTH = 16
MODULE = """
from transformer import Data, Model, Transformer


class Tuned(Transformer):
    def network(self, folder):
        import os, pathlib, extra  # The launcher never gets here.

        with open(os.environ["TRACES"], "a") as traces:
            traces.write(".")
        noted = int(pathlib.Path(__file__).with_name("places.txt").read_text())
        places = self.data.length + extra.PLACES + noted + int(os.environ.get("PLACES", 0))
        longer = Transformer(self.model, self.data.model_copy(update={"length": places}))
        return longer.network(folder)
"""


def rewrite(path, text):
    """With its size and its time as they were."""
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_whatever_a_model_reads_is_part_of_its_plan(tmp_path, monkeypatch):
    shutil.copytree(TESTS.parent / "examples" / "transformer", tmp_path, dirs_exist_ok=True)
    (tmp_path / "tuned.py").write_text(MODULE)
    (tmp_path / "extra.py").write_text("PLACES = 0")
    (tmp_path / "places.txt").write_text("0")
    monkeypatch.setenv("TRACES", str(tmp_path / "traces"))
    monkeypatch.setenv("MGPU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    keys = [
        f"model.import_from={tmp_path}",
        "model.name=tuned:Tuned",
        f"model.width={WIDTH}",
        "model.depth=1",
    ]
    gpu = replace(of_instance(instances()["p5.48xlarge"]), count=1)

    def plan(length):
        recipe = load(tmp_path / "recipe.yaml", [*keys, f"data.length={length}"])
        return Planner(RecipeWorkload(recipe, prepare(recipe.task())), gpu).plan()

    first = plan(8)
    assert first.modules == [tmp_path / f"{name}.py" for name in ("extra", "transformer", "tuned")]
    traces = (tmp_path / "traces").read_text()
    for entry in (tmp_path / "cache" / "plans").iterdir():
        entry.write_text(entry.read_text()[:100])
    assert plan(8) == first and (tmp_path / "traces").read_text() == traces

    def added_places():
        return (plan(16).parameters - first.parameters) / WIDTH

    assert added_places() == 8
    (tmp_path / "extra.py").write_text("PLACES = 100")
    assert added_places() == 108
    rewrite(tmp_path / "places.txt", "5")
    assert added_places() == 113
    monkeypatch.setenv("PLACES", "1000")
    assert added_places() == 1113


def test_hosts_must_agree_on_every_module_of_the_model(tmp_path):
    module = tmp_path / "layers_of_mine.py"
    module.write_text("SCALE = 1")
    recipe = load(find("lstm_lm"), TINY_LM)
    (tmp_path / "recipe.yaml").write_text(to_yaml(recipe.sections()))
    (tmp_path / "plan.json").write_text(json.dumps({"modules": [str(module)]}))
    (tmp_path / ".hosts").write_text("mark")
    launchers, data = preflight._view(tmp_path, None)
    assert preflight.check(str(tmp_path), "mark", None, launchers) == data
    module.write_text("SCALE = 2")
    with pytest.raises(InputError, match=r"disagree on the model's code in .*layers_of_mine\.py"):
        preflight.check(str(tmp_path), "mark", None, launchers)
