import gzip
import json
import lzma
import random

import numpy as np
import pytest

from mgpu.data import lines
from mgpu.data.prepared import prepare
from mgpu.data.text import Dictionary
from mgpu.errors import InputError
from mgpu.models.nematus import corpus as pairs
from mgpu.recipe.load import find, load

SOURCE, TARGET = "a b a\n\nc é\nb b b b b\n", "x y\nlost\nz\nlost\n"


def prepared(*overrides):
    task = load(find("demo"), overrides).task()
    data = prepare(task)
    return data, task.examples(data.folder, "train"), task.examples(data.folder, "valid")


def corpus(folder, source=None, name="source"):
    (folder / name).write_bytes(source or SOURCE.encode())
    (folder / "target").write_text(TARGET)
    return f"data.train=[{folder / name}, {folder / 'target'}]", "data.maxlen=4"


def test_empty_and_long_pairs_are_skipped_and_the_rest_is_padded(tmp_path):
    data, train, valid = prepared(*corpus(tmp_path))
    assert valid is None
    assert "2 pairs (2 skipped" in data.notes[0]
    fields = train.collate(np.array([0, 1]), 3, [4, 3])
    assert fields["source"].T.tolist() == [[4, 3, 4, 0], [5, 6, 0, -1], [-1] * 4]
    assert fields["target"].T.tolist() == [[4, 5, 0], [6, 0, -1], [-1] * 3]
    assert fields["previous"].T.tolist() == [[-1, 4, 5], [-1, 6, 0], [-1] * 3]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("marked", ("\ufeff" + SOURCE.replace("\n", "\r\n")).encode()),
        ("unended", SOURCE.rstrip().encode()),
        ("odd spaces", SOURCE.replace("a b a", " a\u2028b\r\ta ").encode()),
        ("blank lines at the end", f"{SOURCE}\n \n".encode()),
        ("source.gz", gzip.compress(SOURCE.encode())),
        ("source.xz", lzma.compress(SOURCE.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_saved_another_way_gives_the_same_data(tmp_path, name, content):
    assert prepared(*corpus(tmp_path, content, name))[0].digest == prepared(*corpus(tmp_path))[0].digest


def test_a_truncated_gzip_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a whole gzip file"):
        prepared(*corpus(tmp_path, gzip.compress(SOURCE.encode())[:-9], "source.gz"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SOURCE.encode("latin-1"), "line 3 is not UTF-8"),
        (SOURCE.encode("utf-16"), "line 1 is not UTF-8"),
        (SOURCE.replace("\n", "\r").encode(), "carriage returns alone"),
        (b"a\n" + b"b" * 1_000_001, "line 2 has .*over 1,000,000 characters"),
    ],
    ids=["latin-1", "utf-16", "old mac", "long"],
)
@pytest.mark.parametrize("read", [lines.sentences, lines.prose])
def test_text_that_cannot_be_read_is_refused_by_line(tmp_path, content, message, read):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(InputError, match=f"text.*{message}"):
        list(read(tmp_path / "text"))


@pytest.mark.parametrize(
    ("source", "message"),
    [("a\n\nb\nc\nd\n", "has 5 lines .* has 4. Line 2 is blank"), ("a\nb\nd\n\n\n", "has 5 lines .* has 4")],
)
def test_blank_lines_never_hide_a_slip(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        prepared(*corpus(tmp_path, source.encode()))


@pytest.mark.parametrize("seed", range(30))
def test_prose_has_the_same_words_and_line_ends_wherever_it_is_cut(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    text = "".join(f"{'é' * chance.randrange(3)}{chance.choice([*'    ', chr(10)])}" for _ in range(80)) + "z"
    (tmp_path / "text").write_text(text, encoding="utf-8")
    monkeypatch.setattr(lines, "LONGEST", chance.randrange(2, 12))
    found = [word for tokens, ended in lines.prose(tmp_path / "text") for word in tokens + ["."] * ended]
    assert found == [word for line in text.split("\n") if line.strip() for word in [*line.split(), "."]]


@pytest.mark.parametrize("chunk", [1, 3, 4])
def test_pairs_are_stored_alike_in_chunks_of_any_size(tmp_path, monkeypatch, chunk):
    whole = prepared(*corpus(tmp_path))[0]
    monkeypatch.setenv("MGPU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pairs, "_CHUNK", chunk)
    assert prepared(*corpus(tmp_path))[0].digest == whole.digest
    # Runs that were started earlier hold a hash of what np.save writes.
    np.save(tmp_path / "starts.npy", [[0, 0], [5, 5]])
    assert (whole.folder / "train.starts.npy").read_bytes() == (tmp_path / "starts.npy").read_bytes()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"eos": 0, "a": 2, "a": 3}', "has 'a' twice"),
        ('{"eos": 0, "a": "2"}', "gives 'a' the id '2'"),
        ('{"the": 0, "a": 1}', "gives 'the' the id 0, which ends a sentence"),
        ('{"eos": 0,\n}', "is not JSON.*line 2"),
        ("[" * 9999, "is not JSON"),
        ('["eos"]', "should be one JSON object"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_dictionary_is_refused(tmp_path, text, message):
    (path := tmp_path / "words.json").write_text(text)
    with pytest.raises(InputError, match=f"words.json {message}"):
        prepared(*corpus(tmp_path), f"data.dictionaries=[{path}, {path}]")


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ({"eos": 0, "UNK": 1, "a": 2, "b": 3, "c": 9}, [2, 3, 1, 0, 0]),
        ({"<EOS>": 0, "<GO>": 1, "<UNK>": 2, "a": 3, "eos": 4, "c": 9}, [3, 2, 2, 4, 0]),
    ],
)
def test_both_kinds_of_dictionary_under_a_cap(tmp_path, ids, expected):
    (tmp_path / "words.json").write_text(json.dumps(ids))
    dictionary = Dictionary.read(tmp_path / "words.json")
    assert dictionary.size == 10
    assert dictionary.capped(5).encode(["a", "b", "c", "eos"]) == expected


def test_the_real_corpus_and_dictionaries(real_data):
    folder = real_data / "nematus_test"
    _, train, _ = prepared(f"data.train=[{folder}/corpus.en, {folder}/corpus.de]", "data.maxlen=50")
    assert len(train.lengths) == 846
    kinds = [Dictionary.read(folder / name) for name in ("vocab.en.json", "vocab.json")]
    assert [(len(one.ids), one.unknown) for one in kinds] == [(31_915, 1), (94_841, 2)]
