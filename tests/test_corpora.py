"""Corpora as they are published: Common Voice, LibriSpeech, parallel text in one TSV, and MP3 files."""

import json

import numpy as np
import pytest
import soundfile

from mgpu.data import audio
from mgpu.data.prepared import prepare
from mgpu.errors import InputError
from mgpu.recipe.load import find, load

HEADER = "client_id\tpath\tsentence_id\tsentence\tup_votes\tage\n"
SENTENCES = {
    '"Wait, he said.': "wait he said",
    "It\u2019s a well-known fact!": "it's a well known fact",
    '"""Good-bye,"" said the boy."': "good bye said the boy",
}


def prepared(recipe, *overrides):
    return prepare(load(find(recipe), overrides).task())


def sound(seconds=1.0, rate=48000):
    """Half of it is silent, so that an encoder's rate varies."""
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, int(seconds * rate))
    samples[len(samples) // 2 :] = 0
    return samples


def transcripts(data, split="train"):
    alphabet = json.loads((data.folder / "alphabet.json").read_text())
    ids, lengths = (
        np.fromfile(data.folder / f"{split}.ids", np.int32),
        np.load(data.folder / f"{split}.lengths.npy"),
    )
    return ["".join(alphabet[i] for i in row) for row in np.split(ids, lengths[:-1, 1].cumsum())]


def common_voice(folder, sentences, name="train.tsv", suffix=".mp3"):
    (folder / "clips").mkdir(exist_ok=True)
    for number in range(len(sentences)):
        soundfile.write(folder / "clips" / f"voice_{number}.mp3", sound(), 48000)
    rows = (f"ab12\tvoice_{n}{suffix}\tf00d\t{sentence}\t2\t\n" for n, sentence in enumerate(sentences))
    (folder / name).write_text(HEADER + "".join(rows), encoding="utf-8")
    return folder / name


@pytest.mark.parametrize("suffix", [".mp3", ""])
def test_common_voice_is_read_as_published(tmp_path, suffix):
    table = common_voice(tmp_path, SENTENCES, suffix=suffix)
    data = prepared("deepspeech", f"data.train={table}", "data.fold_punctuation=true")
    assert transcripts(data) == list(SENTENCES.values())
    assert data.notes[0].startswith("train: 3 clips, 3 s (folded the case of 3 letters and the punctuation")


def test_a_sentence_that_is_broken_over_two_lines_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2 has 4 fields"):
        prepared("deepspeech", f"data.train={common_voice(tmp_path, ['one' + chr(10) + 'two'])}")


def test_librispeech_is_read_as_published(tmp_path):
    for speaker, lines in {"19": ["NORTHANGER ABBEY", "IT'S HERE"], "26": ["CHAPTER ONE"]}.items():
        (chapter := tmp_path / "dev-clean" / speaker / "198").mkdir(parents=True)
        names = [f"{speaker}-198-{number:04}" for number in range(len(lines))]
        for name in names:
            soundfile.write(chapter / f"{name}.flac", sound(1, 16000), 16000)
        listed = "".join(f"{name} {line}\n" for name, line in zip(names, lines, strict=True))
        (chapter / f"{speaker}-198.trans.txt").write_text(listed)
    (tmp_path / "README.TXT").write_text("About the corpus")
    assert transcripts(prepared("deepspeech", f"data.train={tmp_path}")) == [
        "northanger abbey",
        "it's here",
        "chapter one",
    ]
    (chapter / "26-198.trans.txt").write_text("26-198-0000 CHAPTER TWO\n")
    assert transcripts(prepared("deepspeech", f"data.train={tmp_path}"))[-1] == "chapter two"


def test_a_folder_without_transcripts_is_refused(tmp_path):
    common_voice(tmp_path, ["yes"])
    with pytest.raises(InputError, match=r"no LibriSpeech transcripts.*train\.tsv"):
        prepared("deepspeech", f"data.train={tmp_path}")


def test_a_launch_lists_every_character_that_the_alphabet_lacks(tmp_path):
    train = common_voice(tmp_path, ["plain", "Café & thé!", "".join(map(chr, range(0x4E00, 0x4E40)))])
    valid = common_voice(tmp_path, ["so", "süß"], "dev.tsv")
    keys = f"data.train={train}", f"data.valid={valid}"
    with pytest.raises(InputError) as refusal:
        prepared("deepspeech", *keys, "data.fold_case=false")
    message = str(refusal.value)
    assert f"'é' (U+00E9): 2 in all, first in {train}, line 3" in message
    assert all(repr(character) in message for character in "C&!üß\u4e00\u4e3f")
    assert all(key in message for key in ("fold_case=true", "fold_punctuation=true", "lacks 70 of"))
    with pytest.raises(InputError, match=r"(?s)lacks 2 of.*'ü'.*dev\.tsv, line 3"):
        prepared("deepspeech", *keys, "data.extend_vocabulary=true")
    extended = prepared("deepspeech", keys[0], "data.extend_vocabulary=true", "data.fold_punctuation=true")
    assert transcripts(extended) == ["plain", "café & thé"]


def test_a_quote_that_swallows_a_row_never_joins_the_alphabet(tmp_path):
    (tmp_path / "a.csv").write_text('wav_filename,transcript\na.wav,"yes\nb.wav,no"\n')
    with pytest.raises(InputError, match=r"'\\n'.*a\.csv, line 2"):
        prepared("deepspeech", f"data.train={tmp_path / 'a.csv'}", "data.extend_vocabulary=true")


@pytest.mark.parametrize(
    ("letters", "sentence", "expected"),
    [
        ("ab A", "Ab Ba", "Ab ba"),
        ("AB", "ab", "AB"),
        ("ab -", "a-b, a'b \u2018b\u2019", "a-b ab b"),
        ("ki\u0131", "KIKİ", "k\u0131ki"),
        ("你好", "你好。", "你好"),
    ],
)
def test_only_what_the_alphabet_lacks_is_folded(tmp_path, letters, sentence, expected):
    (tmp_path / "alphabet.txt").write_text("\n".join(letters), encoding="utf-8")
    keys = f"data.alphabet_config_path={tmp_path / 'alphabet.txt'}", "data.fold_punctuation=true"
    data = prepared("deepspeech", f"data.train={common_voice(tmp_path, [sentence])}", *keys)
    assert transcripts(data) == [expected]


def test_mp3_files_in_a_folder_are_used(tmp_path):
    soundfile.write(tmp_path / "a.MP3", sound(8), 48000, format="MP3")
    soundfile.write(tmp_path / "b.mp3", sound(2, 22050), 22050)
    assert prepared("wavenet", f"data.train={tmp_path}").notes == ["train: 2 files, 10 s"]
    whole = soundfile.read(tmp_path / "a.MP3", dtype="float32")[0]
    np.testing.assert_allclose(audio.read(tmp_path / "a.MP3", 48000), whole, atol=1e-6)


def test_an_mp3_file_is_never_read_in_part(tmp_path):
    def encoded(**options):
        soundfile.write(tmp_path / "a.mp3", sound(4), 48000, **options)
        data = (tmp_path / "a.mp3").read_bytes()
        return data, data[data.index(b"\xff\xfb", 100) :]

    def seconds(content):
        (tmp_path / "a.mp3").write_bytes(content)
        return len(audio.read(tmp_path / "a.mp3", 8000)) / 8000

    varying, varying_without_header = encoded()
    _, constant_without_header = encoded(bitrate_mode="CONSTANT", compression_level=0.7)
    tag = b"ID3\4\0\0\0\1\0\0" + bytes(1 << 14)
    assert seconds(tag + varying + b"TAG" + bytes(125)) == 4
    assert seconds(tag + constant_without_header) == pytest.approx(4, abs=0.1)
    for damaged in (varying[: len(varying) // 2], varying + tag + varying, varying_without_header):
        with pytest.raises(InputError, match=r"a\.mp3 is (shorter|longer) than"):
            seconds(damaged)


PAIRS = [('"a b', "x y"), ("", "lost"), ('c "é" d', '"z"'), ("", ""), ("b", "y , y")]


@pytest.mark.parametrize(
    ("header", "row", "columns"),
    [
        ("", "{0}\t{1}\n", "null"),
        ("\ufeff", "{0}\t{1}\t\r\n", "null"),
        ("id\tTarget\tSource\n", "7\t{1}\t{0}\n", "null"),
        ("Export of May\t\n\ntarget\tsource\n", "{1}\t{0}\n", "null"),
        ("de\ten\n", "{1}\t{0}\n", "[en, de]"),
        ("", "1.06\t{0}\tCC-BY\t{1}\n", "[2, 4]"),
    ],
)
@pytest.mark.parametrize("subwords", ["null", 30])
def test_one_tsv_gives_the_data_of_two_files(tmp_path, header, row, columns, subwords):
    for side, name in enumerate(("source", "target")):
        (tmp_path / name).write_text("".join(f"{pair[side]}\n" for pair in PAIRS), encoding="utf-8")
    (tmp_path / "all.tsv").write_text(header + "".join(row.format(*pair) for pair in PAIRS) + "\n", "utf-8")
    keys = f"data.subwords={subwords}", f"data.columns={columns}"
    one = prepared("demo", f"data.train={tmp_path}/all.tsv", *keys)
    two = prepared("demo", f"data.train=[{tmp_path}/source, {tmp_path}/target]", *keys)
    assert (one.digest, one.notes) == (two.digest, two.notes)


def test_a_tsv_with_quotes_around_every_field(tmp_path):
    (tmp_path / "quoted.tsv").write_text('"target"\t"source"\n"x y"\t"a"\n"z"\t"""b"" c"\n')
    (tmp_path / "plain.tsv").write_text('a\tx y\n"b" c\tz\n')
    quoted, plain = (prepared("demo", f"data.train={tmp_path}/{name}.tsv") for name in ("quoted", "plain"))
    assert quoted.digest == plain.digest


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("a\tx\nb y\n", "null", "line 2 has no column 2"),
        ("a\tx\tCC-BY\n", "null", r"line 1 has 3 columns.*data\.columns"),
        ("1\ta\tx\n2\tb\tc\ty\n", "[2, 3]", "line 2 has 4 columns"),
        ("en\tfr\na\tx\n", "[en, de]", "header that names the columns en and de"),
        ("a\tx\n", "[0, 1]", "two different columns"),
        ("", "null", "No pair in"),
    ],
)
def test_a_tsv_whose_columns_are_in_doubt_is_refused(tmp_path, text, columns, message):
    (tmp_path / "all.tsv").write_text(text)
    with pytest.raises(InputError, match=message):
        prepared("demo", f"data.train={tmp_path}/all.tsv", f"data.columns={columns}")
