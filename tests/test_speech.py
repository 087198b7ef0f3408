import gzip
import itertools
import lzma
from collections import defaultdict
from unicodedata import normalize

import numpy as np
import pytest
import python_speech_features
import soundfile

from mgpu.data import audio
from mgpu.data.text import map_ids
from mgpu.errors import InputError
from mgpu.models.deepspeech import corpus, features, sample
from mgpu.models.deepspeech.alphabet import Alphabet
from mgpu.models.deepspeech.decode import Lexicon, beam_search, error_rates, greedy
from mgpu.models.deepspeech.manifest import clips

CSV = "wav_filename,wav_filesize,transcript\né.wav,1,café null\nsub/b.wav,2,nan\n"
ALPHABET = "# A comment\n \na\né\n\\#\n"


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def noise(length):
    return np.random.default_rng(length).integers(-9000, 9000, length).astype(np.int16)


def library_features(integers):
    """As DeepSpeech 0.4.1 calls it."""
    return python_speech_features.mfcc(integers, 16000, 0.032, 0.02, numcep=26, winfunc=np.hamming)


@pytest.mark.parametrize("length", [1, 191, 511, 512, 513, 832, 833, 16000])
def test_features_equal_the_librarys(length):
    integers = noise(length)
    integers[4000:6000] = 0
    ours = features.mfcc(integers / 32768)
    np.testing.assert_allclose(ours, library_features(integers).astype(np.float32), atol=1e-5, strict=True)


def test_features_of_real_speech_equal_the_librarys(real_data):
    listed = list(clips([real_data / "ljspeech/dev.csv"]))
    assert len(listed) == 4
    for clip in listed:
        expected = library_features(soundfile.read(clip.audio, dtype="int16")[0])
        np.testing.assert_allclose(features.of_file(clip.audio), expected, atol=1e-5)


def random_frames(seed, frames, classes):
    return np.log(np.random.default_rng(seed).dirichlet(np.ones(classes), frames))


@pytest.mark.parametrize(("frames", "classes"), [(0, 3), (1, 3), (7, 2), (6, 3), (5, 4)])
def test_a_wide_beam_finds_the_likeliest_labelling(frames, classes):
    for seed in range(15):
        scores, totals = random_frames(seed, frames, classes), defaultdict(float)
        for path in itertools.product(range(classes), repeat=frames):
            labels = tuple(i for i, _ in itertools.groupby(path) if i != classes - 1)
            totals[labels] += np.exp(sum(scores[step] for step in enumerate(path)))
        assert tuple(beam_search(scores, 1024)) == max(totals, key=totals.get)
        spelt = [x for x in totals if set("".join(map(str, x)).split("0")) <= {"", "11", "111"}]
        lexicon = Lexicon([[1, 1], [1, 1, 1]], space=0, classes=classes)
        assert classes < 3 or tuple(beam_search(scores, 1024, lexicon)) == max(spelt, key=totals.get)


def plain_beam_search(probabilities, width):
    beam = {(): (1, 0)}
    for *letters, blank in probabilities:
        following = defaultdict(lambda: [0, 0])
        for prefix, (closed, running) in beam.items():
            following[prefix][0] += (closed + running) * blank
            for i, p in enumerate(letters):
                doubled = prefix[-1:] == (i,)
                following[prefix][1] += running * p * doubled
                following[(*prefix, i)][1] += (closed if doubled else closed + running) * p
        beam = dict(sorted(following.items(), key=lambda item: -sum(item[1]))[:width])
    return list(next(iter(beam)))


@pytest.mark.parametrize("width", [1, 3, 8])
def test_a_narrow_beam_prunes_as_the_plain_algorithm_does(width):
    for seed in range(25):
        scores = random_frames(seed, 30, 3)
        assert beam_search(scores, width) == plain_beam_search(np.exp(scores), width)


def test_only_a_blank_separates_a_doubled_letter():
    certain = np.where(np.eye(3)[[2, 0, 0, 2, 0, 1, 1, 2]], 0, -np.inf)
    assert greedy(certain) == beam_search(certain, 4) == [0, 0, 1]


def test_error_rates_are_over_the_whole_set():
    assert error_rates(["a cut sat", ""], ["a cat sat", "no"]) == {"wer": 2 / 4, "cer": 3 / 11}


@pytest.mark.parametrize(
    "content",
    [
        ALPHABET,
        "\ufeff" + ALPHABET.replace("\n", "\r\n"),
        ALPHABET.rstrip(),
        ALPHABET.replace("\n", " \n") + "  \n",
        ALPHABET.replace("\n", "\n\n"),
        normalize("NFD", ALPHABET),
    ],
)
def test_an_alphabet_saved_any_way(tmp_path, content):
    alphabet = Alphabet.read(saved(tmp_path / "alphabet.txt", content))
    assert alphabet.characters == " aé#"
    assert alphabet.encode("é a#") == alphabet.encode("e\u0301 a#") == [2, 0, 1, 3]
    assert alphabet.decode([2, 0, 1, 3]) == "é a#"


def test_white_space_that_an_alphabet_lacks_is_a_space():
    assert Alphabet(" a\t").encode("a\xa0a\ta") == [1, 0, 1, 2, 1]


def test_an_alphabet_may_list_accents_apart():
    assert Alphabet("e\u0301").encode("ée") == [0, 1, 0]
    assert Alphabet("e\u0301").decode([0, 1, 0]) == "ée"


@pytest.mark.parametrize(
    ("content", "message"),
    [("a\nbc\n", "line 2 is 'bc'"), ("a\nb\na\n", "line 3 repeats 'a' of line 1"), ("# a\n", "is empty")],
)
def test_a_bad_alphabet_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=f"alphabet.txt.*{message}"):
        Alphabet.read(saved(tmp_path / "alphabet.txt", content))


VARIANTS = {
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n").replace("/", "\\"),
    "mac.csv": normalize("NFD", CSV).replace("\n", "\r"),
    "unended.csv": CSV.rstrip(),
    "blank rows.csv": "\n" + CSV.replace("\n", "\n,,\n \n"),
    "semicolons.csv": CSV.replace(",", ";"),
    "tabs.tsv": CSV.replace(",", "\t"),
    "spaced.csv": CSV.replace(",", " , "),
    "joined.csv": CSV.replace("sub/", f"\ufeff{CSV.splitlines()[0]}\nsub/"),
    "titled.csv": "sep=;\nClips, by date\n\n" + CSV.replace(",", ";").replace("wav_filename", "WAV filename"),
    "columns.csv": 'Transcript,Note,WAV_FILENAME\n"café null","a, b; c",é.wav\nnan,,sub/b.wav,\n',
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "packed.csv.XZ": lzma.compress(CSV.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_csv_saved_any_way(tmp_path, name):
    (tmp_path / "sub").mkdir()
    paths = [saved(tmp_path / "é.wav", ""), saved(tmp_path / "sub/b.wav", "")]
    listed = clips([saved(tmp_path / name, VARIANTS[name])])
    assert [(clip.audio, clip.transcript) for clip in listed] == [(paths[0], "café null"), (paths[1], "nan")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "header"),
        (CSV.partition("\n")[2], "line 1 .*header"),
        ("a.wav,1,yes\n" + CSV, "line 1 .*header"),
        (CSV.replace("wav_filesize", "transcript"), "line 1 .*each once"),
        (CSV + "\nc.wav,3,yes, no\n", "line 5 has 4 fields"),
        (CSV + "c.wav,yes\n", "line 4 has 2 fields"),
        (CSV + ",3,yes\n", "line 4 has no wav_filename"),
        (CSV.replace("café", '"café'), "line 2 is not CSV"),
        (CSV.encode("latin-1"), "line 2 is not UTF-8"),
    ],
)
def test_a_bad_csv_is_refused_by_line(tmp_path, content, message):
    with pytest.raises(InputError, match=f"bad.csv.*{message}"):
        corpus.store(tmp_path, "train", [saved(tmp_path / "bad.csv", content)], Alphabet(" acefnlsuyé"), 1)


def test_unusable_clips_are_skipped_and_named(tmp_path):
    for name, length in (("three", 1152), ("second", 16000), ("long", 16001)):
        audio.write(tmp_path / f"{name}.wav", noise(length) / 32768, 16000)
    saved(tmp_path / "bad.wav", "not audio")
    rows = "three.wav,abc three.wav,abb absent.wav,a bad.wav,a long.wav,a second.wav, second.wav,zz"
    csvs = [saved(tmp_path / "a.csv", "\n".join(["wav_filename,transcript", *rows.split()]))]
    note = corpus.store(tmp_path, "train", csvs, Alphabet.DEFAULT, 1)
    assert note.replace(f"{tmp_path}/", "") == (
        "2 clips, 1 s (skipped 1 too short for the transcript: three.wav; 1 missing: absent.wav; "
        "1 unreadable: bad.wav; 1 over 1 s: long.wav; 1 without a transcript: second.wav)"
    )
    lengths = np.load(tmp_path / "train.lengths.npy")
    assert (lengths.dtype, lengths.tolist()) == (np.int32, [[3, 3], [50, 2]])
    assert map_ids(tmp_path / "train.ids").tolist() == [1, 2, 3, 26, 26]
    expected = np.concatenate([features.of_file(tmp_path / name) for name in ("three.wav", "second.wav")])
    assert np.array_equal(np.fromfile(tmp_path / "train.features", np.float32).reshape(-1, 26), expected)
    with pytest.raises(InputError, match=r"no usable clip in .*a\.csv \(skipped 4 over 0.01 s"):
        corpus.store(tmp_path, "valid", csvs, Alphabet.DEFAULT, 0.01)


def test_the_sample_clips(tmp_path):
    files = sample.write(tmp_path)
    listed = list(clips([*files["train"], *files["valid"]]))
    assert len({clip.transcript for clip in listed}) == 96 + 16
    assert all(1 <= audio.seconds(clip.audio) <= 2.5 for clip in listed)
    assert corpus.store(tmp_path, "train", files["train"], Alphabet.DEFAULT, 3).startswith("96 clips")


def test_the_real_digits(tmp_path, real_data):
    alphabet = Alphabet.read(real_data / "fsdd/alphabet.txt")
    assert alphabet == Alphabet.DEFAULT
    assert corpus.store(tmp_path, "valid", [real_data / "fsdd/dev.csv"], alphabet, 30) == "100 clips, 41 s"
