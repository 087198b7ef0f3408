"""`mgpu report`, and the traces that it and Perfetto read."""

import json
import shutil
from html.parser import HTMLParser

import pytest

from helpers import TINY_LM, mgpu, records, sets
from mgpu.report.advice import advice
from mgpu.report.record import Record


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.text += text


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("report") / "<b>a&b"
    overrides = sets(*TINY_LM, "parallel.xla=none", "train.validate_every=3")
    layout = ["--cpus", 2, "--layout", "stages=2,microbatches=2"]
    mgpu("launch", "lstm_lm", *overrides, *layout, "--steps", 6, "--profile", "--out", run)
    return run


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / trained.name, symlinks=True)


def test_the_profile_has_every_step_of_every_rank_on_one_clock(trained):
    events = json.loads((trained / "trace.json").read_text())["traceEvents"]
    first, last, updates = (
        [event for event in events if event["name"] == name]
        for name in ("words forward", "softmax forward", "update")
    )
    assert [event["pid"] for event in updates] == [0] * 6 + [1] * 6
    assert [(event["pid"], later["pid"]) for event, later in zip(first, last, strict=True)] == [(0, 1)] * 12
    assert all(event["ts"] < later["ts"] + later["dur"] for event, later in zip(first, last, strict=True))


def test_each_ranks_waits_add_up_to_those_of_the_steps_after_the_first(trained):
    timeline, trace = (json.loads((trained / f"{name}.json").read_text()) for name in ("timeline", "trace"))
    assert timeline["step"] == 6
    for rank, seconds in enumerate(timeline["seconds"]):
        spans = [event for event in trace["traceEvents"] if event["pid"] == rank and event["ph"] == "X"]
        second_step = [span["ts"] for span in spans if span["cat"] == "input"][1]
        for kind in ("communication", "input", "idle"):
            waits = [span["dur"] for span in spans if span["cat"] == kind and span["ts"] >= second_step]
            assert seconds[kind] == pytest.approx(sum(waits) / 1e6)
        assert seconds["compute"] > 0


def test_the_page_shows_the_run_and_keeps_its_names_as_text(run):
    hostile = "</title><script>x</script>"
    for name in ("plan.json", "timeline.json"):
        (run / name).write_text((run / name).read_text().replace("lstm1", hostile))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert mgpu("report", run).stdout == f"{run / 'report.html'}\n"
    page = Page(run / "report.html")
    assert not page.tags & {"script", "b", "link", "img"}
    assert not page.attributes & {"src", "href"}
    for shown in (run.name, f"{hostile} forward", f"Loss {records(run)[-1]['loss']:.4f} at step 6", "rank 1"):
        assert shown in page.text


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("idle", "microbatches=4"),
        ("communication", "batch_size"),
        ("input", "disk"),
        ("compute", "Add devices"),
    ],
)
def test_the_advice_follows_the_largest_loss_of_time(run, kind, words):
    timeline = json.loads((run / "timeline.json").read_text())
    timeline["seconds"] = [{"compute": 6, "idle": 0.5} | {kind: 4}] * 2
    (run / "timeline.json").write_text(json.dumps(timeline))
    assert words in advice(Record.read(run))


def test_a_run_without_a_timeline_has_a_page_and_other_input_is_refused(run, tmp_path):
    (run / "timeline.json").unlink()
    mgpu("report", run, "--out", tmp_path / "old.html")
    assert "has not recorded where its time goes" in Page(tmp_path / "old.html").text
    assert "ends in .html" in mgpu("report", run, "--out", run / "plan.json", status=2).stderr
    assert "holds no training" in mgpu("report", tmp_path, status=2).stderr
    (run / "plan.json").write_text("{")
    assert "is damaged" in mgpu("report", run, status=2).stderr
