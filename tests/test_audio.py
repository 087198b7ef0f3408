import numpy as np
import pytest
import soundfile

from mgpu.data import audio
from mgpu.data.prepared import prepare
from mgpu.data.sources import Skipped, files_in
from mgpu.data.text import map_ids
from mgpu.errors import InputError
from mgpu.files import digest
from mgpu.models.wavenet import sample, waves
from mgpu.models.wavenet.task import Fragments
from mgpu.recipe.load import find, load


def tone(rate, seconds=0.25, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "gains"),
    [
        ("a.wav", "PCM_U8", 8000, [1]),
        ("a.wav", "PCM_16", 16000, [1]),
        ("ä 音.WAV", "PCM_24", 44100, [1.5, 0.5]),
        ("a.wav", "PCM_32", 96000, [0, 1, 2, 1, 1, 1]),
        ("a.wav", "FLOAT", 48000, [1, 1]),
        ("a.wav", "DOUBLE", 22050, [1]),
        ("a.flac", "PCM_16", 11025, [1]),
        ("a.flac", "PCM_24", 192000, [0.5, 1.5]),
    ],
)
def test_every_format_gives_the_same_sound(tmp_path, name, subtype, rate, gains):
    soundfile.write(tmp_path / name, np.outer(tone(rate, 3), gains), rate, subtype)
    samples = audio.read(tmp_path / name, 16000)
    assert (samples.dtype, samples.shape, audio.seconds(tmp_path / name)) == (np.float32, (48000,), 3)
    error = abs(samples - tone(16000, 3))[200:-200].max()
    assert error < (0.02 if subtype == "PCM_U8" else 2e-4)


def test_resampling_neither_aliases_nor_overshoots(tmp_path):
    audio.write(tmp_path / "high.wav", tone(16000, hertz=3000), 16000)
    assert abs(audio.read(tmp_path / "high.wav", 4410)[200:-200]).max() < 1e-3
    audio.write(tmp_path / "square.wav", np.sign(tone(16000)), 16000)
    assert abs(audio.read(tmp_path / "square.wav", 4410)).max() == 1


def test_written_samples_come_back_exactly_and_loud_ones_are_clipped(tmp_path):
    audio.write(tmp_path / "a.wav", np.array([-2, -0.25, 0, 3 / 32768, 2]), 8000)
    assert (audio.read(tmp_path / "a.wav", 8000) * 32768).tolist() == [-32768, -8192, 0, 3, 32767]


def test_a_wav_file_written_to_a_pipe_is_read_whole(tmp_path):
    audio.write(tmp_path / "a.wav", tone(8000), 8000)
    data = bytearray((tmp_path / "a.wav").read_bytes())
    data[4:8] = data[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(data)
    assert len(audio.read(tmp_path / "a.wav", 8000)) == 2000


def test_a_flac_file_written_to_a_pipe_is_read_whole(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", tone(8000, 40), 8000)
    expected, data = audio.read(path, 8000), bytearray(path.read_bytes())
    data[22:42] = bytes(20)  # The number of samples, and their hash.
    path.write_bytes(data)
    assert audio.seconds(path) == 40 and np.array_equal(audio.read(path, 8000), expected)


@pytest.mark.parametrize(
    "name",
    [
        "absent.wav",
        "text.wav",
        "text.raw",
        "empty.wav",
        "nan.wav",
        "unscaled.wav",
        "cut.wav",
        "cut.rf64",
        "cut.flac",
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, name):
    path = tmp_path / name
    if path.stem == "text":
        path.write_text("not audio")
    elif path.stem == "cut":
        soundfile.write(path, tone(8000, 2), 8000)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    elif path.stem != "absent":
        soundfile.write(
            path, {"nan": [0, np.nan], "unscaled": [0, 9e3], "empty": []}[path.stem], 8000, "FLOAT"
        )
    with pytest.raises(InputError, match=name):
        audio.read(path, 8000)


def test_files_are_found_in_order_without_hidden_ones(tmp_path):
    root = tmp_path / ".hidden parent"
    for name in ("b.wav", "a/c.FLAC", "d.wav/e.wav", "._b.wav", ".trash/f.wav", "notes.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    assert files_in(root, audio.SUFFIXES) == [root / "a/c.FLAC", root / "b.wav", root / "d.wav/e.wav"]
    assert files_in(root / "notes.txt", audio.SUFFIXES) == [root / "notes.txt"]
    with pytest.raises(InputError, match=r"no \.mid file"):
        files_in(root, [".mid"])
    with pytest.raises(InputError, match="does not exist"):
        files_in(root / "absent", [".mid"])


def test_linked_folders_are_followed_once(tmp_path):
    for name in ("data/own/a.wav", "disk/b.wav"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    links = {
        "data/far": "disk",
        "data/far too": "disk",
        "data/again": "data/own",
        "data/up": "",
        "disk/back": "data",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    assert files_in(tmp_path / "data", [".wav"]) == [tmp_path / "data/far/b.wav", tmp_path / "data/own/a.wav"]


def test_everything_skipped_is_counted_and_a_few_are_named():
    skipped = Skipped()
    assert str(skipped) == ""
    for name in "abcdefg":
        skipped.add("unreadable", name)
    skipped.add("too short", "h")
    assert str(skipped) == " (skipped 7 unreadable: a, b, c, d, e, ...; 1 too short: h)"


def test_quantising_follows_the_originals_formulas():
    samples = np.array([-3, -1, -0.5, 0, 0.01, 0.5, 1, 3])
    assert waves.quantise(samples, 256, True).tolist() == [0, 0, 15, 127, 156, 239, 255, 255]
    assert waves.quantise(samples, 256, False).tolist() == [0, 0, 63, 127, 128, 191, 255, 255]


@pytest.mark.parametrize("ulaw", [True, False])
@pytest.mark.parametrize("bins", [16, 256, 1000])
def test_a_sample_lies_between_its_restored_bin_and_the_next(bins, ulaw):
    samples = np.linspace(-1, 1, 10_001)
    ids = waves.quantise(samples, bins, ulaw)
    assert (ids[0], ids[-1]) == (0, bins - 1)
    assert (waves.restore(ids, bins, ulaw) <= samples + 1e-6).all()
    assert (waves.restore(ids + 1, bins, ulaw) >= samples - 1e-6).all()


def test_unusable_recordings_are_skipped_and_named(tmp_path, tmp_path_factory):
    for name, length in (("a.wav", 70_000), ("b.wav", 100), ("d.flac", 101)):
        soundfile.write(tmp_path / name, tone(8000, 9)[:length], 8000)
    (tmp_path / "c.wav").touch()
    (tmp_path / "e.aac").touch()
    soundfile.write(tmp_path / "late fault.wav", np.append(np.zeros(300_000), np.nan), 8000, "FLOAT")
    soundfile.write(tmp_path / "long.wav", np.zeros(12 * 3600 + 1), 1)
    out = tmp_path_factory.mktemp("stored")
    assert waves.store(out, "train", tmp_path, 8000, 256, True, 100).replace(f"{tmp_path}/", "") == (
        "2 files, 9 s (skipped 1 not .wav or .flac or .mp3: e.aac; 1 too short: b.wav; "
        "2 unreadable: c.wav, late fault.wav; 1 over 12 hours: long.wav)"
    )
    with pytest.raises(InputError, match=r"long\.wav lasts over 12 hours"):
        audio.read(tmp_path / "long.wav", 8000)
    # Runs that were started earlier hold this very hash.
    assert (out / "train.digest").read_text() == digest(*files_in(tmp_path, audio.SUFFIXES))
    assert np.load(out / "train.lengths.npy").tolist() == [70_000, 101]
    samples = np.concatenate([soundfile.read(tmp_path / name)[0] for name in ("a.wav", "d.flac")])
    assert np.array_equal(map_ids(out / "train.ids"), waves.quantise(samples, 256, True))
    with pytest.raises(InputError, match=r"no readable audio .* 3 too short"):
        waves.store(out, "valid", tmp_path, 8000, 256, True, 70_000)


@pytest.mark.parametrize("stride", [1, 4, 5, 30])
def test_fragments_start_a_stride_apart_and_never_span_files(tmp_path, stride):
    np.save(tmp_path / "a.lengths.npy", [20, 6, 11])
    np.arange(37, dtype=np.int32).tofile(tmp_path / "a.ids")
    fragments = Fragments(tmp_path, "a", 5, stride, 5)
    count = len(fragments.lengths)
    starts = fragments.collate(np.arange(count), count, [5])["samples"][0]
    assert starts.tolist() == [*range(0, 15, stride), 20, *range(26, 32, stride)]


def test_the_sample_tunes(tmp_path):
    folders = sample.write(tmp_path)
    notes = [waves.store(tmp_path, split, folders[split], 4410, 256, True, 1024) for split in folders]
    assert notes == ["6 files, 30 s", "1 file, 5 s"]
    assert len({path.read_bytes() for path in files_in(tmp_path, audio.SUFFIXES)}) == 7


def test_the_real_music(tmp_path, real_data):
    assert waves.store(tmp_path, "a", real_data / "music_wav/train", 4410, 256, True, 0) == "2 files, 141 s"


@pytest.mark.parametrize(("recipe", "source"), [("wavenet", "a.wav"), ("deepspeech", "a.csv")])
def test_a_resume_sees_changed_audio_but_not_another_rounding(recipe, source, tmp_path, monkeypatch):
    def identity(cache):
        monkeypatch.setenv("MGPU_CACHE", str(tmp_path / cache))
        return prepare(load(find(recipe), [f"data.train={tmp_path / source}"]).task()).digest

    sound, read = np.sin(np.arange(16000) / 9) / 2, audio.read
    audio.write(tmp_path / "a.wav", sound, 16000)
    (tmp_path / "a.csv").write_text("wav_filename,transcript\na.wav,la\n")
    first = identity("first")
    monkeypatch.setattr(audio, "read", lambda *arguments: read(*arguments) * np.float32(1.001))
    assert identity("second") == first
    audio.write(tmp_path / "a.wav", -sound, 16000)
    assert identity("third") != first
