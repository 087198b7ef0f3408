"""Using what was trained: evaluating, generating and exporting, for every model."""

import errno
import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import tensorflow as tf
from rapidfuzz.distance import Levenshtein

from helpers import SMALL, TINY_LM, mgpu, records, sets, tensors
from mgpu.data.prepared import prepare, splits
from mgpu.data.text import END
from mgpu.errors import DiskFull, InputError
from mgpu.files import new_file
from mgpu.inference.session import InferenceSession
from mgpu.inference.trained import LOGITS, LOSS, Trained
from mgpu.model import PADDING
from mgpu.models.musicvae import sample
from mgpu.models.musicvae.network import INSTRUMENTS
from mgpu.models.musicvae.notes import read_midi
from mgpu.models.nematus.corpus import fields
from mgpu.run.folder import Saved

RUNS = SMALL | {
    "lstm_lm": [*TINY_LM, "parallel.data=2", "parallel.vocab=2"],
    "demo": ["data.subwords=70", "train.precision=float32", "train.validate_by=chrf", "train.samples=0"],
}
STEPS = {"demo": 25}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def saved(name):
        if not (folder / name).exists():
            steps, ranks = STEPS.get(name, 3), 1 + (name == "lstm_lm")
            overrides = sets(*RUNS[name], "parallel.xla=none", f"train.validate_every={steps}")
            mgpu("launch", name, *overrides, "--cpus", ranks, "--steps", steps, "--out", folder / name)
        return Saved.open(folder / name, trust=False)

    return saved


def validation(saved):
    task = saved.recipe.task()
    return task.examples(prepare(task).folder, "valid")


def generated(saved, *files, **options):
    return "".join(
        InferenceSession(saved).generator.generate(files, saved.recipe.task().generation(**options))
    )


def whole(saved, wanted, given):
    """Tensors of the network as it runs in training, over all times at once."""
    trained = Trained(saved.recipe.task(), saved.learnt, saved.checkpoint)
    return trained.function(
        lambda: [*map(trained.values(tf.nest.map_structure(tf.constant, given)).__getitem__, wanted)]
    )()


@pytest.mark.parametrize("name", RUNS)
def test_evaluation_finds_the_loss_that_validation_did(runs, name):
    saved = runs(name)
    found = InferenceSession(saved).measure(validation(saved))
    assert found["loss"] == pytest.approx(records(saved.run, "valid_loss")[0]["valid_loss"], rel=1e-5)


def test_exports_give_the_same_outputs_without_mgpu(runs, tmp_path):
    ids, keys, heat = np.arange(3, 15, dtype=np.int32).reshape(6, 2), np.array([4, 5]), np.float32(1)
    calls = {
        "demo": {"translate": {"source": ids, "beam_size": np.int32(3)}},
        "lstm_lm": {"advance": {"ids": ids, "state": np.ones((4, 2, 16), np.float32)}},
        "chatbot_rnn": {"advance": {"ids": ids, "state": np.ones((2, 2, 16), np.float32)}},
        "deepspeech": {"listen": {"features": np.sin(np.arange(520, dtype=np.float32)).reshape(10, 2, 26)}},
        "wavenet": {"extend": {"samples": ids, "count": np.int32(40), "temperature": heat, "keys": keys}},
        "musicvae_trio": {
            "encode": {"tokens": np.arange(1536, dtype=np.int32).reshape(256, 2, 3) % 90},
            "decode": {"z": np.ones((2, 4), np.float32), "temperature": heat, "keys": keys},
        },
    }
    for name, signatures in calls.items():
        (session := InferenceSession(runs(name))).export(tmp_path / name)
        assert signatures.keys() == session.generator.functions.keys()
        for signature, inputs in signatures.items():
            np.savez(tmp_path / name / f"{signature}.in", **inputs)
            np.savez(
                tmp_path / name / f"{signature}.out",
                **session.generator.functions[signature](*inputs.values()),
            )
    program = """
import pathlib, sys, numpy, tensorflow as tf
sys.modules["mgpu"] = None
for folder in pathlib.Path().iterdir():
    model = tf.saved_model.load(folder)
    for name, function in model.signatures.items():
        inputs, outputs = (numpy.load(folder / f"{name}.{way}.npz") for way in ("in", "out"))
        for key, x in function(**{key: tf.constant(x) for key, x in inputs.items()}).items():
            numpy.testing.assert_allclose(x, outputs[key], atol=1e-6)
        print(name)
"""
    assert len(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split()) == 7
    assert {"source.json", "subwords.model"} < {
        path.name for path in (tmp_path / "demo/assets.extra").iterdir()
    }


def test_beam_search_reports_the_true_score_and_ignores_its_neighbours(runs):
    saved = runs("demo")
    pairs, translate = validation(saved), InferenceSession(saved).generator.functions["translate"]
    source = pairs.collate(np.arange(6), 6, pairs.lengths.max(axis=0))["source"]
    greedy, beam = translate(source, 1), translate(source, 5)
    assert np.mean(beam["score"]) > np.mean(greedy["score"])
    for row in (0, 3):
        alone = source[source[:, row] != PADDING, row][:, None]
        for width, found in ((1, greedy), (5, beam)):
            ids = found["target"][:, row].numpy().tolist()
            target = np.array(ids[: ids.index(END) + 1], np.int32)[:, None]
            np.testing.assert_array_equal(translate(alone, width)["target"][: len(target)], target)
            loss, logits = whole(saved, [LOSS, LOGITS], fields(alone, target))
            assert float(found["score"][row]) == pytest.approx(-float(loss) / len(target), rel=1e-4)
            assert width > 1 or (np.argmax(logits, -1) == target)[:-1].all()


def test_translation_from_the_command_line(runs, tmp_path):
    """The run has moved, and its best checkpoint was chosen by chrF."""
    run = shutil.copytree(runs("demo").run, tmp_path / "moved run", symlinks=True)
    scores = json.loads(mgpu("evaluate", run, "--json").stdout)
    assert scores["chrf"] == pytest.approx(records(run, "valid_loss")[0]["valid_chrf"])
    lines = mgpu("generate", run, "--beam_size", 2, input="\ufeffsix hundred\r\n\r\nnew wörds").stdout.split(
        "\n"
    )
    assert [bool(line) for line in lines] == [True, False, True, False]
    assert "▁" not in lines[0]
    assert "beam_size" in mgpu("generate", run, "--beam-size", 0, status=2).stderr
    assert "already exists" in mgpu("export", run, "--out", tmp_path, status=2).stderr
    assert "not an mgpu run" in mgpu("evaluate", tmp_path, status=2).stderr


def test_a_validation_script_gets_the_outputs_and_picks_the_best(tmp_path):
    script = tmp_path / "score it.sh"
    script.write_text(
        '#!/bin/sh\ncd "$(dirname "$0")"; cp "$1" seen; echo >> calls; echo -$(wc -l < calls) BLEU\n'
    )
    script.chmod(0o755)
    overrides = [
        *SMALL["deepspeech"],
        "parallel.xla=none",
        "train.validate_every=1",
        f"train.valid_script={script}",
    ]
    mgpu("launch", "deepspeech", *sets(*overrides), "--steps", 2, "--out", tmp_path / "run")
    assert [(r["valid_script"], r["best"]) for r in records(tmp_path / "run", "best")] == [
        (-1, True),
        (-2, False),
    ]
    assert (tmp_path / "seen").read_text().count("\n") == 16
    assert Saved.open(tmp_path / "run", trust=False).checkpoint.name == "step-1"


def test_a_run_that_names_its_own_code_is_not_imported_unasked(runs, tmp_path):
    run = shutil.copytree(runs("wavenet").run, tmp_path / "run", symlinks=True)
    (run / "recipe.yaml").write_text(
        (run / "recipe.yaml").read_text().replace("name: wavenet", "name: this:s")
    )
    with pytest.raises(InputError, match="--trust"):
        Saved.open(run, trust=False)
    assert "this" not in sys.modules


def test_the_chatbot_carries_each_rows_state_from_step_to_step(runs):
    saved = runs("chatbot_rnn")
    streams, session = validation(saved), InferenceSession(saved)
    total, advance = 0, session.generator.functions["advance"]
    for stretch in np.array_split(np.arange(len(streams.lengths)), 12):
        text = streams.collate(stretch, len(stretch), [8])
        total += whole(saved, [LOSS], {name: ids.T.reshape(-1, 1) for name, ids in text.items()})[0]
    found = session.measure(streams)
    assert found["loss"] == pytest.approx(float(total) / streams.lengths.sum(), rel=1e-6)
    assert found["bits_per_character"] == pytest.approx(found["loss"] / math.log(2))
    ids, start = text["previous"], np.zeros((2, len(stretch), 16), np.float32)
    in_two = advance(ids[3:], advance(ids[:3], start)["state"])
    np.testing.assert_allclose(
        in_two["log_probabilities"], advance(ids, start)["log_probabilities"], atol=1e-5
    )
    assert {x.shape for x in tensors(saved.checkpoint, "carried").values()} == {(12, 16)}


def test_a_chat_remembers_until_it_is_reset(runs, tmp_path):
    (tmp_path / "lines").write_text("--temperature 0\n--n 9\nhello\n--n 4\n--reset\nhello\n")
    first, again = generated(runs("chatbot_rnn"), tmp_path / "lines").splitlines()
    assert 0 < len(again) <= 4 < len(first) <= 9 and first.startswith(again) and ">" not in first


def test_a_chat_takes_a_new_seed_and_answers_a_line_that_starts_with_a_dash(runs, tmp_path):
    (tmp_path / "lines").write_text("--n 30\n" + "--reset\n--seed 7\n-- well, hello\n" * 2)
    first, again = generated(runs("chatbot_rnn"), tmp_path / "lines").splitlines()
    assert first == again != ""


def test_the_language_model_continues_each_line(runs, tmp_path):
    (tmp_path / "lines").write_text("the value of\nif\n")
    lines = [generated(runs("lstm_lm"), tmp_path / "lines", length=5, seed=seed) for seed in (1, 1, 2)]
    assert lines[0] == lines[1] != lines[2]
    assert lines[0].startswith("the value of ") and lines[0].splitlines()[1].startswith("if ")


def test_transcribing_files_gives_what_was_scored(runs):
    saved = runs("deepspeech")
    task = saved.recipe.task()
    with splits(task) as files:
        for width in (1, 8):
            scored = InferenceSession(saved).generator.score(
                files["valid"], None, task.decoding(beam_width=width)
            )
            assert generated(saved, *files["valid"], beam_width=width).splitlines() == scored.outputs
            assert any(scored.outputs)


def test_each_listed_clip_has_an_output_and_a_long_one_is_scored(runs, tmp_path):
    """A validation script compares the outputs with its references line by line."""
    saved, noise = runs("deepspeech"), np.random.default_rng(0).uniform(-0.5, 0.5, 8000 * 61)
    soundfile.write(tmp_path / "long.wav", noise, 8000)
    soundfile.write(tmp_path / "short.wav", noise[:8000], 8000)
    table = tmp_path / "clips.csv"
    table.write_text("wav_filename,transcript\nmissing.wav,no\nlong.wav,one  two\nshort.wav,ten\n")
    task = saved.recipe.task()
    task.store(folder := shutil.copytree(saved.learnt, tmp_path / "data"), "valid", [table])
    options = task.decoding(beam_width=1)
    scored = InferenceSession(saved).generator.score([table], task.examples(folder, "valid"), options)
    heard = generated(saved, tmp_path / "long.wav", tmp_path / "short.wav", beam_width=1).splitlines()
    assert scored.outputs == ["", *heard] and all(heard)
    assert scored.scores["cer"] == sum(map(Levenshtein.distance, heard, ["one two", "ten"])) / 10


def test_cached_wavenet_generation_equals_running_the_whole_window(runs, tmp_path):
    saved = runs("wavenet")
    start = np.random.default_rng(0).integers(32, size=(24, 200), dtype=np.int32)
    extend = InferenceSession(saved).generator.functions["extend"]
    (logits,) = whole(saved, [LOGITS], {"samples": start})
    likeliest = np.argmax(logits, -1)
    assert len(np.unique(likeliest)) > 2
    for time in (15, 20, 24):
        np.testing.assert_array_equal(
            extend(start[:time], 1, 0.0, np.arange(200))["samples"][0], likeliest[time - 15]
        )
    paths = [generated(saved, seconds=0.1, output_dir=tmp_path).strip() for _ in range(2)]
    (first, rate), (second, _) = map(soundfile.read, paths)
    assert (
        paths[0] != paths[1] and (len(first), rate) == (441, 4410) and first.std() and (first == second).all()
    )


def test_musicvae_plays_what_the_folded_network_predicts(runs, tmp_path):
    saved, z = runs("musicvae_trio"), np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32) * 300
    tokens = InferenceSession(saved).generator.functions["decode"](z, 0.0, np.arange(2))["tokens"].numpy()
    for index, logits in enumerate(whole(saved, INSTRUMENTS, {"z": z, "tokens": tokens})):
        unfolded = np.argmax(logits, -1).reshape(16, 16, 2).swapaxes(0, 1).reshape(256, 2)
        np.testing.assert_array_equal(unfolded, tokens[..., index])
    ends = sorted(sample.write(tmp_path)["valid"].iterdir())[:2]
    for files in ([], ends):
        paths = generated(saved, *files, num_outputs=3, output_dir=tmp_path).splitlines()
        assert len(paths) == 3 and all(read_midi(tmp_path / path) for path in paths)
    with pytest.raises(InputError, match="two MIDI files"):
        generated(saved, ends[0])


def test_generated_files_never_share_a_name_and_a_failed_one_is_removed(tmp_path):
    with new_file(tmp_path / "trio.mid") as first, new_file(tmp_path / "trio.mid") as second:
        assert first != second
    with pytest.raises(DiskFull, match=str(tmp_path)), new_file(tmp_path / "trio.mid"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert sorted(tmp_path.iterdir()) == [first, second]
