"""`train.init_from`: a run starts where its base was, whatever its data, vocabulary and layout."""

import json
import shutil
import string

import numpy as np
import pytest
from safetensors.numpy import save_file

from helpers import SMALL, TESTS, TINY_LM, losses, mgpu, records, sets, tensors, write_corpus
from mgpu.cli.fine_tuning import prepare_for
from mgpu.data import audio
from mgpu.data.learnt import keep_learnt
from mgpu.data.prepared import prepare
from mgpu.errors import InputError
from mgpu.model import Task
from mgpu.models.musicvae import sample as music
from mgpu.models.nematus.words import Words
from mgpu.recipe.load import BUNDLED, find, load, to_yaml
from mgpu.recipe.settings import DataSettings, InputFile, ModelSettings

NEMATUS = [
    "model.state_size=8",
    "model.rnn_layer_normalisation=false",
    "train.samples=0",
    "train.precision=float32",
]
STILL = ["train.learning_rate=1e-30", "train.min_learning_rate=0", "train.validate_every=1"]


def text(folder, seed):
    """Each seed ranks the words and the letters in another order, and has some of its own."""
    chance = np.random.default_rng(seed)
    words = [*(a + b for a in "abcdef" for b in "ghij"), *(f"{seed}{b}" for b in "ghij")]
    lines = chance.permutation(words)[chance.geometric(0.12, (120, 5)) % len(words)]
    (folder / f"{seed}.txt").write_text("".join(" ".join(line) + "\n" for line in lines))
    return folder / f"{seed}.txt"


def pairs(folder, seed):
    return json.dumps([str(text(folder, seed)), str(text(folder, seed + 2))])


def recordings(folder, seed):
    (folder := folder / str(seed)).mkdir()
    for number in range(4):
        audio.write(folder / f"{number}.wav", np.sin(np.arange(8000) / (seed + number)) / 2, 16000)
    return folder


def speech(folder, seed):
    rows = "".join(f"{number}.wav,{word * seed}\n" for number, word in enumerate(["ab", "z", "no ", "it'"]))
    (table := recordings(folder, seed) / "clips.csv").write_text(f"wav_filename,transcript\n{rows}")
    return table


def trios(folder, seed):
    (folder := folder / str(seed)).mkdir()
    return music.write(folder)["train" if seed == 1 else "valid"]


CASES = {
    "nematus": ("demo", [*NEMATUS, "data.subwords=40"], pairs, "data=2,vocab=2"),
    "lstm_lm": ("lstm_lm", TINY_LM, text, None),
    "chatbot_rnn": ("chatbot_rnn", SMALL["chatbot_rnn"], text, None),
    "deepspeech": ("deepspeech", SMALL["deepspeech"], speech, "stages=2"),
    "musicvae": ("musicvae_trio", SMALL["musicvae_trio"], trios, None),
    "wavenet": ("wavenet", SMALL["wavenet"], recordings, None),
}


def launch(recipe, out, steps, keys, layout=None):
    devices = ["--cpus", 2, "--layout", layout] if layout else ["--cpus", 1]
    keys = [*keys, "parallel.xla=none"]  # Compiling would take longer than these few steps.
    return mgpu("launch", recipe, "--out", out, "--steps", steps, *devices, *sets(*keys)).stderr


def alphabet_key(folder, characters):
    (folder / "alphabet.txt").write_text("\n".join(characters), encoding="utf-8")
    return f"data.alphabet_config_path={folder / 'alphabet.txt'}"


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    """A run that trained on one corpus and validated on another, and the keys that train on that other."""
    runs = {}

    def trained(model):
        if model not in runs:
            folder, (recipe, keys, corpus, _) = tmp_path_factory.mktemp(model), CASES[model]
            own, other = corpus(folder, 1), corpus(folder, 2)
            keys = [*keys, f"data.valid={other}", "train.learning_rate=0.02", "train.warmup_steps=0"]
            launch(recipe, folder / "base", 6, [*keys, f"data.train={own}", "train.validate_every=6"])
            runs[model] = folder / "base", [*keys, f"data.train={other}"]
        return runs[model]

    return trained


@pytest.mark.parametrize("model", BUNDLED)
def test_a_run_on_other_data_starts_at_its_bases_loss(base_of, tmp_path, model):
    (base, keys), (recipe, _, _, layout) = base_of(model), CASES[model]
    if model == "deepspeech":
        keys = [*keys, alphabet_key(tmp_path, f"'{string.ascii_lowercase[::-1]} ")]
    launch(recipe, tmp_path / "tuned", 1, [*keys, *STILL, f"train.init_from={base}"], layout)
    (expected,), (found,) = (records(run, "valid_loss") for run in (base, tmp_path / "tuned"))
    assert found["valid_loss"] == pytest.approx(expected["valid_loss"], abs=1e-5)


def test_new_words_start_fresh_and_the_run_outlives_its_base(base_of, tmp_path):
    original, keys = base_of("lstm_lm")
    base, run = shutil.copytree(original, tmp_path / "base", symlinks=True), tmp_path / "tuned"
    keys = [*keys, "data.extend_vocabulary=true", "model.vocab_size=300", f"train.init_from={base}", *STILL]
    said = launch("lstm_lm", run, 1, keys, "data=2,vocab=2")
    old, new = (json.loads((folder / "data/words.json").read_text()) for folder in (base, run))
    assert new.items() > old.items()
    assert new.keys() - old.keys() == {"2g", "2h", "2i", "2j"}
    assert f"words: {len(old)} keep the base's weights, 4 new start fresh" in said
    before, after = tensors(base / "checkpoints/step-6"), tensors(run / "checkpoints/step-1")
    added = list(range(len(old), len(new)))
    for name, value in before.items():
        kept = np.delete(np.arange(211), added) if len(value) == 211 else slice(None)
        np.testing.assert_allclose(after[name][kept], value[kept], atol=1e-20)
    assert (before["softmax/bias"][added] < -0.01).all()
    assert abs(after["softmax/bias"][added]).max() < 1e-20
    assert after["embedding/rows"][[*added, *range(211, 300)]].std() == pytest.approx(0.05, rel=0.2)

    shutil.rmtree(base)
    shutil.rmtree(prepare_for(load(find("lstm_lm"), keys), run)[0].folder)
    launch("lstm_lm", run, 2, keys, "data=2,vocab=2")
    first, second = records(run, "valid_loss")
    assert (len(losses(run)), second["valid_loss"]) == (2, pytest.approx(first["valid_loss"], abs=1e-6))


def test_evaluation_reads_a_corpus_that_is_laid_out_unlike_the_runs(base_of, tmp_path):
    base, _ = base_of("deepspeech")
    shutil.copytree(base.with_name("2"), tmp_path / "clips")
    sentences = ["Abab!", "ZZ.", "No, no", "It'it'"]
    rows = "".join(f"{number}.wav\t{sentence}\n" for number, sentence in enumerate(sentences))
    (table := tmp_path / "test.tsv").write_text(f"path\tsentence\n{rows}")
    assert "--fold-punctuation true" in mgpu("evaluate", base, table, status=2).stderr
    scores = json.loads(mgpu("evaluate", base, table, "--fold-punctuation", "true", "--json").stdout)
    assert scores["loss"] == pytest.approx(records(base, "valid_loss")[0]["valid_loss"], abs=1e-5)


def saved_run(folder, recipe, weights=None):
    """A run that has a checkpoint, made without training."""
    (checkpoint := folder / "checkpoints/step-1").mkdir(parents=True)
    save_file(weights or {"weight": np.zeros(1, np.float32)}, checkpoint / "weights.safetensors")
    (checkpoint / "progress.json").write_text('{"format": 1, "precision": "float32", "step": 1}')
    (folder / "recipe.yaml").write_text(to_yaml(recipe.sections()))
    keep_learnt(prepare_for(recipe, None)[0].folder, folder / "data")
    return folder


def tuned(name, base, *keys):
    recipe = load(find(name), [*keys, f"train.init_from={base}"])
    return recipe, *prepare_for(recipe, base.with_name("tuned"))


def inherited(recipe, data, shapes):
    """The starting weights, read in ranges that cut through rows. Fresh elements are -1."""
    from mgpu.frontends.recipe.inherited import Inherited

    base = recipe.train.init_from
    checkpoint = base / "checkpoints/step-1"
    source = Inherited(
        recipe.task(), data.folder, base, checkpoint, shapes, lambda _, __, into: into.fill(-1)
    )
    weights = {name: np.full(shape, np.nan, np.float32) for name, shape in shapes.items()}
    for name, weight in weights.items():
        for start in range(0, weight.size, 5):
            source.read(name, start, weight.ravel()[start : start + 5])
    return weights


def numbered(shapes):
    return {
        name: np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for name, shape in shapes.items()
    }


def test_an_alphabet_is_matched_by_letter(tmp_path):
    def shapes(classes):
        return {"layer6.dense/kernel": (3, classes), "layer6.dense/bias": (classes,), "other": (2, 4)}

    table, before = f"data.train={speech(tmp_path, 1)}", numbered(shapes(11))
    base = load(find("deepspeech"), [table, alphabet_key(tmp_path, "abzno it'q")])
    base = saved_run(tmp_path / "base", base, before)
    assert (
        (tuned("deepspeech", base, table)[1].folder / "alphabet.json")
        .read_text()
        .startswith('["a", "b", "z"')
    )
    recipe, data, lines = tuned("deepspeech", base, table, alphabet_key(tmp_path, "éü'ti onzba"))
    assert "10 keep the base's weights, 2 new start fresh, 1 of the base's are dropped" in lines[1]
    after = inherited(recipe, data, shapes(12))
    assert after["layer6.dense/bias"].tolist() == [-1, -1, 8, 7, 6, 5, 4, 3, 2, 1, 0, 10]
    assert after["layer6.dense/kernel"][2].tolist() == [-1, -1, 30, 29, 28, 27, 26, 25, 24, 23, 22, 32]
    assert np.array_equal(after["other"], before["other"])


def test_given_dictionaries_of_either_kind_are_matched_by_token(tmp_path):
    def keys(name, ids):
        (tmp_path / name).write_text(json.dumps(ids))
        given = f"data.dictionaries=[{tmp_path / name}, {tmp_path / name}]"
        return f"data.train={write_corpus(tmp_path / 'text', [3])}", given

    def shapes(rows):
        return {
            "source_embedding/rows": (rows, 2),
            "target_embedding/rows": (rows, 2),
            "softmax/bias": (rows,),
        }

    old = load(find("demo"), keys("old.json", {"eos": 0, "UNK": 1, "a": 2, "b": 3}))
    base = saved_run(tmp_path / "base", old, numbered(shapes(4)))
    new = {"<EOS>": 0, "<GO>": 1, "<UNK>": 2, "b": 3, "eos": 4, "a": 5}
    recipe, data, _ = tuned("demo", base, *keys("new.json", new))
    after = inherited(recipe, data, shapes(6))
    assert after["softmax/bias"].tolist() == [0, -1, 1, 3, -1, 2]
    assert after["source_embedding/rows"][:, 1].tolist() == [1, -1, 3, 7, -1, 5]
    with pytest.raises(InputError, match="names softmax/bias, which is none of its weights"):
        inherited(recipe, data, {name: shape for name, shape in shapes(6).items() if "rows" in name})


@pytest.mark.parametrize("tied", ["true", "false"])
def test_subwords_are_extended_by_new_characters(tmp_path, tied):
    keys = "data.subwords=40", f"model.tie_encoder_decoder_embeddings={tied}"
    base = saved_run(tmp_path / "base", load(find("demo"), [*keys, f"data.train={pairs(tmp_path, 1)}"]))
    (tmp_path / "new.tsv").write_text("ag да\tbh нет\n", encoding="utf-8")
    keys = *keys, f"data.train={tmp_path / 'new.tsv'}"
    assert (
        "source tokens in training are unknown (data.extend_vocabulary"
        in tuned("demo", base, *keys)[1].notes[0]
    )
    _, data, _ = tuned("demo", base, *keys, "data.extend_vocabulary=true")
    assert data.notes == ["train: 1 pairs"]
    old, new = Words(base / "data", "target"), Words(data.folder, "target")
    assert new.decode(new.encode(["тент", "bh"])) == "тент bh"
    known = (tmp_path / "3.txt").read_text().split()
    assert new.encode(known) == old.encode(known)


def test_characters_that_the_base_lacks_are_counted_or_added(tmp_path):
    base = saved_run(tmp_path / "base", load(find("chatbot_rnn"), [f"data.train={text(tmp_path, 1)}"]))
    other = text(tmp_path, 2)
    whole, twos = len(other.read_text()), other.read_text().count("2")
    notes = tuned("chatbot_rnn", base, f"data.train={other}")[1].notes
    assert notes[1] == f"train: {whole - twos:,} characters (left out {twos} unknown, most often '2')"
    _, data, lines = tuned("chatbot_rnn", base, f"data.train={other}", "data.extend_vocabulary=true")
    assert data.notes == [f"train: {whole:,} characters"]
    assert lines[1].endswith("1 new start fresh")


def test_a_full_table_names_the_size_that_would_hold_the_new_words(tmp_path):
    keys = "model.vocab_size=10", "data.extend_vocabulary=true"
    base = saved_run(tmp_path / "base", load(find("lstm_lm"), [*keys, f"data.train={text(tmp_path, 1)}"]))
    other = text(tmp_path, 2)
    needed = len({*json.loads((base / "data/words.json").read_text()), *other.read_text().split()})
    assert (
        f"model.vocab_size={needed} add" in tuned("lstm_lm", base, *keys, f"data.train={other}")[1].notes[0]
    )


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (["wavenet", "data.use_ulaw=false"], ["wavenet"], "only for data.use_ulaw=False"),
        (["wavenet", "model.dilation_depth=4", "model.nb_stacks=2"], ["wavenet"], "dilation_depth=4"),
        (["chatbot_rnn"], ["lstm_lm"], "only for model.name=chatbot_rnn"),
        (["demo"], ["demo", "data.subwords=99"], "Set data.subwords=null"),
    ],
)
def test_keys_that_give_the_weights_another_meaning_are_refused(tmp_path, before, after, message):
    base = saved_run(tmp_path / "base", load(find(before[0]), before[1:]))
    with pytest.raises(InputError, match=message):
        tuned(after[0], base, *after[1:])


def test_no_weight_of_the_base_is_dropped_and_no_other_base_is_loaded(tmp_path):
    shapes = {"embedding/rows": (40, 2), "softmax/bias": (40,), "output_projection/rows": (40, 2)}
    keys = "model.vocab_size=40", "model.state_size=512", f"data.train={text(tmp_path, 1)}"
    base = saved_run(tmp_path / "base", load(find("lstm_lm"), keys), numbered(shapes))
    recipe, data, lines = tuned("lstm_lm", base, *keys, "model.tie_embeddings=true")
    assert lines[-1].endswith("model.tie_embeddings (False to True)")
    del shapes["output_projection/rows"]
    with pytest.raises(InputError, match="has output_projection/rows, and this model does not"):
        inherited(recipe, data, shapes)
    (base / "data/words.json").write_text('{"<EOS>": 0}')
    with pytest.raises(InputError, match="Another run has taken the place"):
        inherited(recipe, data, shapes)
    (base / "data/words.json").unlink()
    with pytest.raises(InputError, match=r"lacks words\.json"):
        tuned("lstm_lm", base, *keys)


def test_a_resume_keeps_the_vocabulary_that_the_run_began_with(tmp_path):
    first, second = (load(find("lstm_lm"), [f"data.train={text(tmp_path, seed)}"]) for seed in (1, 2))
    recipe, data, _ = tuned("lstm_lm", saved_run(tmp_path / "base", first), f"data.train={second.data.train}")
    run = saved_run(tmp_path / "run", recipe)
    shutil.rmtree(tmp_path / "base")
    saved_run(tmp_path / "base", second)
    assert prepare_for(recipe, run)[0].digest == prepare_for(second, run)[0].digest == data.digest
    assert prepare(second.task()).digest != data.digest


def test_a_run_that_took_only_weights_from_its_base_resumes_with_its_own_vocabulary(tmp_path):
    """As earlier versions started them."""
    run = shutil.copytree(TESTS / "fixtures/format-2", tmp_path / "old") / "run"
    base = saved_run(tmp_path / "base", load(find("lstm_lm"), [f"data.train={text(tmp_path, 1)}"]))
    recipe = load(run.with_name("recipe.yaml"), [f"train.init_from={base}"])
    assert prepare_for(recipe, run)[0].digest == json.loads((run / "run.json").read_text())["data"]


def test_a_launch_that_saved_nothing_leaves_no_vocabulary_to_the_next(tmp_path):
    keys = [f"data.train={pairs(tmp_path, 1)}"]
    base = saved_run(tmp_path / "base", load(find("demo"), [*keys, "data.subwords=40"]))
    keep_learnt(tuned("demo", base, *keys)[1].folder, kept := tmp_path / "data")
    (kept / "notes.json").write_text("mine")
    keep_learnt(prepare(load(find("demo"), keys).task()).folder, kept)
    names = {path.name for path in kept.rglob("*.*")}
    assert names == {"learnt.txt", "notes.json", "source.json", "target.json"}


class Numbers(DataSettings):
    train: InputFile


class Centred(Task):
    """A user's task that knows nothing of fine-tuning."""

    examples = network = None

    def __init__(self, model: ModelSettings, data: Numbers):
        self.model, self.data = model, data

    def learn(self, folder, files):
        np.save(folder / "mean.npy", np.loadtxt(files).mean())

    def store(self, folder, split, files):
        return str(np.loadtxt(files) - np.load(folder / "mean.npy"))


class LearnsAsItStores(Centred):
    def store(self, folder, split, files):
        (folder / "labels.json").write_text(json.dumps(files.read_text().split()))
        return "stored"


def fine_tune_own(folder, name):
    (folder / "own.yaml").write_text(f"model: {{name: 'test_fine_tuning:{name}'}}")
    (folder / "old").write_text("1 3")
    (folder / "new").write_text("10 20")
    base = saved_run(folder / "base", load(folder / "own.yaml", [f"data.train={folder / 'old'}"]))
    return tuned(str(folder / "own.yaml"), base, f"data.train={folder / 'new'}")[1]


def test_a_users_task_inherits_all_that_its_base_learnt(tmp_path):
    assert fine_tune_own(tmp_path, "Centred").notes == ["train: [ 8. 18.]"]


def test_a_users_task_that_would_replace_an_inherited_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"replaces labels\.json"):
        fine_tune_own(tmp_path, "LearnsAsItStores")
