import gzip
import json

import numpy as np
import pytest

from mgpu.data.prepared import prepare
from mgpu.data.text import Dictionary
from mgpu.errors import InputError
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
        ("source.gz", gzip.compress(SOURCE.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_saved_another_way_gives_the_same_data(tmp_path, name, content):
    assert prepared(*corpus(tmp_path, content, name))[0].digest == prepared(*corpus(tmp_path))[0].digest


def test_a_truncated_gzip_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a whole gzip file"):
        prepared(*corpus(tmp_path, gzip.compress(SOURCE.encode())[:-9], "source.gz"))


def test_text_in_another_encoding_is_refused_by_line(tmp_path):
    with pytest.raises(InputError, match="line 3 is not UTF-8"):
        prepared(*corpus(tmp_path, SOURCE.encode("latin-1")))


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
