import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import mgpu
from mgpu.cli.init import init
from mgpu.errors import InputError
from mgpu.models.nematus.shell import UNKNOWN, Script
from mgpu.recipe.load import SECTIONS, SHIPPED, load

SCRIPT = """\
#!/bin/bash
# Don't forget the dev set.
here=`dirname $0`
corpus="$here/../text"   # tokenised
. $here/languages
SIZES="--dim_word 256 --n_words=-1"

CUDA_VISIBLE_DEVICES=$card python3 $tools/nematus/train.py $SIZES \\
  --datasets $corpus/train.$from "${corpus}/train.${to}" \\
  --valid_source_dataset $corpus/dev.$from --valid_target_dataset $corpus/dev.$to \\
  --valid_script $(dirname "$0")/score.sh \\
  --lrate=5e-4 --layer_normalisation --enc_recurrence_transition_depth 3 --validFreq '700' \\
  --n_words_src 900 --no_sort_by_length --dec_depth 1 --reload latest_checkpoint \\
  --enc_depth 2 --decay_c 1e-6 --no_shuffle --dispFreq 10 > train.log 2>&1
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def carried(name, text):
    """The recipe and its opening comments."""
    init(write(name, text), Path("recipe.yaml"))
    return load(Path("recipe.yaml")), Path("recipe.yaml").read_text().partition("\nmodel:")[0]


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_is_written_whole_and_its_defaults_can_be_uncommented(path):
    init(path.stem, Path("recipe.yaml"))
    text, recipe = Path("recipe.yaml").read_text(), load(path)
    assert load(Path("recipe.yaml")) == recipe
    assert text.splitlines()[0] == path.read_text().splitlines()[0]
    explained = re.findall(r"^  ## .*\n  (?:# )?(\w+): ", text, re.MULTILINE)
    assert explained == [key for name in SECTIONS for key in recipe.sections()[name]]
    assert load(Path(write("all.yaml", text.replace("\n  # ", "\n  ")))).sections() == recipe.sections()


@pytest.mark.parametrize("text", [SCRIPT, "\ufeff" + SCRIPT.replace("\n", "\r\n")], ids=["unix", "windows"])
def test_a_script_is_carried_over_and_the_rest_is_listed(text, capsys):
    files = [
        Path(write(f"my work/{name}")).resolve()
        for name in ("text/train.fi", "text/train.et", "text/dev.fi", "text/dev.et", "bin/score.sh")
    ]
    files[-1].chmod(0o755)
    write("my work/bin/languages", "from=fi; export to=et")
    init(write("my work/bin/train.sh", text), Path("my work/recipes/new.yaml"))
    written = Path("my work/recipes/new.yaml").read_text()
    recipe = load(Path("my work/recipes/new.yaml"))
    model, data, train = recipe.model, recipe.data, recipe.train
    assert "  train: [../text/train.fi, ../text/train.et]" in written
    assert [path.resolve() for path in (*data.train, *data.valid, train.valid_script)] == files
    assert (model.embedding_size, model.source_vocab_size, model.target_vocab_size) == (256, 900, None)
    assert (model.rnn_layer_normalisation, model.rnn_enc_transition_depth) == (True, 3)
    assert (train.learning_rate, train.validate_every, data.maxibatch_size) == (5e-4, 700, 1)
    assert (model.state_size, data.maxlen, train.validate_by) == (1000, 100, "loss")
    for account in (capsys.readouterr().err, written.replace("# ", "").partition("\n\n")[0]):
        differs, idle = (re.findall(r"^  (\w+)", part, re.MULTILINE) for part in account.split("no effect"))
        assert (differs, idle) == (["enc_depth", "decay_c", "no_shuffle"], ["reload", "dispFreq"])


def test_a_script_is_never_run_and_tensorflow_is_not_loaded():
    write("vars", "touch w")
    write(
        "train.sh", '. ./vars\nn=`touch y`\ntouch z\ntrain.py --dim $(touch x) --maxlen $n --patience 3 "$@"'
    )
    code = "import sys, pathlib, mgpu.cli.init as i; i.init('train.sh', pathlib.Path('recipe.yaml'))"
    code += "; assert 'tensorflow' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert sorted(path.name for path in Path().iterdir()) == ["recipe.yaml", "train.sh", "vars"]
    assert re.findall(r"  (.*): only running", result.stderr) == ["$@", "maxlen `touch y`", "dim $(touch x)"]
    assert load(Path("recipe.yaml")).train.patience == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a='1 2'; run $a \"$a\" '$a' \\$a a#b\\ c # d", ["1", "2", "1 2", "$a", "$a", "a#b c"]),
        ("a=1\na+=2\na=3 run $a", ["12"]),
        ("a=1\nif test -f x; then\n a=2\nfi\nb=3\nrun $a $b", ["?$a", "3"]),
        ("a=1\ntest -f x && a=2\nrun $a", ["?$a"]),
        ("a=1\nf() {\n a=2\n}\nrun $a", ["?$a"]),
        ("a=1\n(a=2; b=2)\nfunction f {\n c=2\n}\nd=4\nrun $a $c $d", ["?$a", "?$c", "4"]),
        ("a=1\nfor a in 2 3; do run $a; done", ["?$a"]),
        ("a=(1 2)\nrun $a ${b:-3} $((1 + 2)) $PATH", ["?(1 2)", "?${b:-3}", "?$((1 + 2))", "?$PATH"]),
        ("cat <<END\nit's\nEND\n. ./train.sh\nrun 1 2>log | tee x", ["1"]),
        ('run "$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/a" $(dirname $1)', ["HERE/a", "?$(dirname $1)"]),
    ],
)
def test_shell_words(text, words, tmp_path):
    found = next(c.words for c in Script(Path(write("train.sh", text))).commands if "run" in c.words)
    found = [word.replace(UNKNOWN, "?").replace(str(tmp_path), "HERE") for word in found]
    assert found[found.index("run") + 1 :] == words


@pytest.mark.parametrize(("start", "folder"), [("", "bin"), ("", "."), ("cd $(dirname $0)/../far\n", "far")])
def test_relative_paths_start_where_the_script_would_find_them(start, folder):
    files = [Path(write(f"{folder}/{name}")).resolve() for name in "ab"]
    recipe, _ = carried("bin/train.sh", f"{start}python nmt.py --datasets a b")
    assert [path.resolve() for path in recipe.data.train] == files


def test_absent_files_are_written_and_mentioned(capsys):
    init(write("train.sh", ". ./gone\ntrain.py --datasets a b --dictionaries $x c"), Path("recipe.yaml"))
    assert "  train: [a, b]" in Path("recipe.yaml").read_text()
    assert re.search(
        r"(?s)gone.*tell data.dictionaries.*data.train: there is no file", capsys.readouterr().err
    )


def test_a_config_is_carried_over_and_its_text_stays_text():
    names = [write("a: [b], #c"), write("null")]
    config = {"datasets": None, "source_dataset": names[0], "target_dataset": names[1], "state_size": 64}
    config |= {"source_vocab_sizes": [50], "rnn_layer_normalization": True, "rnn_enc_depth": 1}
    config |= {"learning_schedule": "constant", "warmup_steps": 8000, "transformer_num_heads": 8}
    config |= {"optimizer": "adadelta", "odd\nextends: x\u2028y: 1\x85\x1b": "\rparallel: 3"}
    recipe, header = carried("model.json", json.dumps(config))
    assert [path.name for path in recipe.data.train] == names
    assert (recipe.model.source_vocab_size, recipe.model.rnn_layer_normalisation) == (50, True)
    assert (recipe.train.warmup_steps, recipe.train.optimizer) == (0, "adam")
    assert all(line.startswith("#") for line in header.splitlines())
    assert re.findall(r"#   (\w+)", header.partition("no effect")[0]) == ["optimizer", "odd"]


def test_the_transformer_schedule_becomes_its_peak_and_decay():
    recipe, _ = carried("train.sh", "train.py --dim 100 --learning_schedule transformer --warmup_steps 400")
    assert (recipe.train.schedule, recipe.train.warmup_steps) == ("inverse_sqrt", 400)
    assert recipe.train.learning_rate == pytest.approx(0.005)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--use_dropout --dropout_hidden 0.1", (True, 0.2, 0.1)),
        ("--dropout_hidden 0.1", (False, 0.2, 0.1)),
        ("--rnn_dropout_hidden 0.1", (True, 0.0, 0.1)),
    ],
)
def test_dropout_follows_the_version_that_the_names_belong_to(options, expected):
    model = carried("train.sh", f"train.py {options}")[0].model
    assert (model.rnn_use_dropout, model.rnn_dropout_embedding, model.rnn_dropout_hidden) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"model_type": "transformer"}', "Transformer"),
        ("a.sh", "train.py --model_type=transformer", "Transformer"),
        ("a.json", '{"eos": 0, "UNK": 1, "patience": 2}', "no Nematus settings"),
        ("a.json", "{", "not JSON"),
        ("a.sh", "# train.py --dim 8", "no Nematus settings"),
        ("a.sh", "\ntrain.py --dim '8", "line 2"),
        ("model.npz", "PK\0", "not UTF-8 text"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(name, text, message):
    with pytest.raises(InputError, match=message):
        init(write(name, text), Path("recipe.yaml"))
    assert not Path("recipe.yaml").exists()


def test_the_command_prints_the_recipe_and_never_overwrites():
    write("recipe.yaml", mine := "# mine")
    assert "exists already" in mgpu("init", status=2).stderr
    assert Path("recipe.yaml").read_text() == mine
    assert load(Path(write("out.yaml", mgpu("init", "--out", "-").stdout))).model.state_size == 1024
