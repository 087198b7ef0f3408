"""Scores and outputs cover all of their input, suit its language, and equal validation's."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sacrebleu
import tensorflow as tf

from helpers import COMMAND, TESTS, mgpu, records, sets
from mgpu.data.prepared import prepare
from mgpu.errors import InputError
from mgpu.inference.session import InferenceSession
from mgpu.run.folder import Saved

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
DIGITS = dict(zip(WORDS, "零一二三四五六七八九", strict=True))
LONG = 5
"""The place of the validation line of 1,200 words."""


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


@pytest.fixture(scope="module")
def chinese(tmp_path_factory):
    """A run that spells digits in Chinese, which has no spaces, and is validated by BLEU."""
    folder, chance, keys = tmp_path_factory.mktemp("chinese"), np.random.default_rng(0), []
    for split, count in (("train", 600), ("valid", 12)):
        lines = [chance.choice(WORDS, chance.integers(5, 8)) for _ in range(count)]
        if split == "valid":
            lines[LONG] = chance.choice(WORDS, 1200)
        source = write_lines(folder / f"{split}.en", map(" ".join, lines))
        target = write_lines(folder / f"{split}.zh", ("".join(map(DIGITS.get, line)) for line in lines))
        keys.append(f"data.{split}={json.dumps([source, target])}")
    keys += ["data.subwords=75", "data.maxlen=20", "train.validate_by=bleu", "train.validate_every=25"]
    keys += ["train.precision=float32", "train.samples=0", "parallel.xla=none"]
    launched = mgpu("launch", "demo", *sets(*keys), "--cpus", 1, "--steps", 25, "--out", folder / "run")
    (folder / "launch.log").write_text(launched.stderr)
    return Saved.open(folder / "run", trust=False)


def translations(saved, path):
    return InferenceSession(saved).generator.generate([path], saved.recipe.task().generation())


def test_chinese_is_scored_by_character_and_the_signature_says_so(chinese):
    source, target = chinese.recipe.data.valid
    outputs, references = "".join(translations(chinese, source)).splitlines(), target.read_text().splitlines()
    expected = sacrebleu.corpus_bleu(outputs, [references], tokenize="zh").score
    assert records(chinese.run, "valid_bleu")[0]["valid_bleu"] == pytest.approx(expected)
    assert expected > 0 == sacrebleu.corpus_bleu(outputs, [references], tokenize="none").score
    assert "tok:zh" in (chinese.run.parent / "launch.log").read_text()
    scores = json.loads(mgpu("evaluate", chinese.run, "--json", "--bleu-tokenizer", "none").stdout)
    assert scores["bleu"] == 0 and "|tok:none|" in scores["bleu_signature"]


TEXTS = {
    "Chinese with names": ("zh", "Microsoft 今天发布了新的产品。", "Microsoft 今天发布了旧的产品。"),
    "Japanese": ("char", "今日はとてもいい天気です。", "今日はとてもわるい天気です。"),
    "Thai": ("char", "วันนี้อากาศดีมาก", "วันนี้อากาศร้อนมาก"),
    "Korean": ("13a", "오늘 날씨가 정말 아주 좋습니다.", "내일 날씨가 정말 아주 좋습니다."),
    "raw": ("13a", "Yes, a man in a hat sleeps.", "No, a man in a hat sleeps!"),
    "tokenised": ("none", "yes , the man &apos;s dog sleeps .", "no , the man &apos;s dog sleeps ."),
}


@pytest.mark.parametrize("text", TEXTS)
def test_the_tokeniser_suits_the_references(text):
    from mgpu.models.nematus import bleu

    tokenizer, reference, output = TEXTS[text]
    metric = bleu.metric([reference], "auto")
    expected = sacrebleu.corpus_bleu([output], [[reference]], tokenize=tokenizer).score
    assert metric.corpus_score([output], None).score == expected > 10
    assert f"|eff:no|tok:{tokenizer}|" in str(metric.get_signature())


def test_bleu_tells_right_from_wrong_where_no_line_has_four_words():
    from mgpu.models.nematus import bleu

    metric = bleu.metric(["New York", "Rio de Janeiro"], "auto")
    assert metric.corpus_score(["New York", "Rio de Janeiro"], None).score == pytest.approx(100)
    assert 0 < metric.corpus_score(["New York", "Rio da Prata"], None).score < 100


def test_a_very_long_line_is_translated_in_pieces_and_displaces_no_other(chinese, tmp_path):
    lines = chinese.recipe.data.valid[0].read_text().splitlines()
    write_lines(tmp_path / "all", [*lines, "", " ".join([f"{lines[0]} ."] * 200)])
    write_lines(tmp_path / "short", [*lines[:LONG], *lines[LONG + 1 :], "", f"{lines[0]} ."])
    *found, repeated = translations(chinese, tmp_path / "all")
    *expected, once = translations(chinese, tmp_path / "short")
    assert len(found.pop(LONG)) > 200 and found == expected
    assert "".join(repeated.split()) == "".join(once.split()) * 200 != ""


def test_the_lines_before_an_unreadable_one_are_translated(chinese, tmp_path):
    (tmp_path / "lines").write_bytes(b"one two\nthree\nf\xfcnf\n")
    outputs = translations(chinese, tmp_path / "lines")
    assert next(outputs).strip() and next(outputs).strip()
    with pytest.raises(InputError, match="line 3 is not UTF-8"):
        next(outputs)


@pytest.mark.parametrize("model", ["nematus", "lstm_lm"])
def test_a_pipe_is_answered_while_it_is_open(model, request):
    run = request.getfixturevalue("chinese").run if model == "nematus" else TESTS / "fixtures/format-2/run"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "generate", run], **pipes) as process, ThreadPoolExecutor(1) as reader:
        try:
            for count in (1, 3):
                process.stdin.write(b"one two three\n" * count)
                process.stdin.flush()
                for _ in range(count):
                    assert reader.submit(process.stdout.readline).result(timeout=120).strip()
        finally:
            process.stdin.close()
        assert process.wait() == 0 and process.stdout.read() == b""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "train").write_text("a quick brown fox jumps over the lazy dog. " * 9)
    (folder / "valid").write_text("my box is packed with five dozen jugs of ink. " * 3)
    (folder / "recipe.yaml").write_text(
        "model: {name: 'own_tasks:Bytes'}\ndata: {train: train, valid: valid}\nparallel: {xla: none}\n"
        "train: {batch_size: 8, learning_rate: 0.1, max_steps: 3, validate_every: 3, precision: float32}\n"
    )

    def saved(trait, *overrides):
        if not (run := folder / trait).exists():
            overrides = sets(f"model.trait={trait}", *overrides)
            mgpu("launch", folder / "recipe.yaml", *overrides, "--cpus", 1, "--out", run)
        return Saved.open(run, trust=True)

    return saved


def measured(saved, session):
    task = saved.recipe.task()
    return session.measure(task.examples(prepare(task).folder, "valid"))["loss"]


def validated(saved):
    return pytest.approx(records(saved.run, "valid_loss")[0]["valid_loss"], rel=1e-5)


def test_evaluation_applies_the_scales_of_a_loss(own):
    saved = own("scales")
    assert measured(saved, InferenceSession(saved)) == validated(saved)


def test_evaluation_takes_fewer_rows_when_memory_runs_out(own, monkeypatch):
    def hungry(values):
        """Asks for more memory than any machine has, unless there are at most four rows."""
        size = tf.where(tf.shape(values["ids"])[0] > 4, 2**24, 1)
        return {"zero": (tf.reduce_sum(tf.zeros([size, size])), 1)}

    saved = own("scales")
    monkeypatch.setattr((session := InferenceSession(saved)).generator, "measures", hungry)
    assert measured(saved, session) == validated(saved)


def test_stock_keras_layers_get_their_trained_weights_and_no_mask_that_training_lacked(own):
    """Its generator also prints while validation scores it."""
    saved = own("keras", "train.validate_by=windows")
    assert records(saved.run, "valid_windows")[0]["valid_windows"] == 22
    assert measured(saved, InferenceSession(saved)) == validated(saved)


def test_a_model_without_a_generator_is_evaluated_without_its_training_data(own):
    saved = own("total")
    moved = (train := saved.recipe.data.train).rename(train.with_name("moved"))
    try:
        scores = json.loads(mgpu("evaluate", "--trust", saved.run, "--json").stdout)
    finally:
        moved.rename(train)
    assert scores == {"loss": validated(saved)}
