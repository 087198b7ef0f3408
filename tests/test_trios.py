import csv
import gzip
import io
import json
import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

from mgpu.errors import InputError
from mgpu.models.musicvae import corpus, sample
from mgpu.models.musicvae.notes import METRE, NOTE, TEMPO, Piece, read_midi, read_tfrecord
from mgpu.models.musicvae.trios import SIZES, windows, write_midi


@pytest.fixture(scope="module")
def music(real_data):
    return real_data / "midi_trios"


@pytest.fixture(scope="module")
def pieces(music):
    return {str(path.relative_to(music)): read_midi(path) for path in corpus.files(music)}


def stored(source, folder, most=None, spread=False):
    note = corpus.store(source, folder / "windows", most, spread)
    return np.fromfile(folder / "windows", np.int16).reshape(-1, 256, 3), note


def tune(bars=16):
    """Every token of each instrument in turn. Only a sounding note is ended."""
    steps = np.arange(16 * bars)
    return np.column_stack([(steps + 2) % 90, 89 - steps % 90, steps * 37 % 512])


def trio(bars, *extra, tempos=(), metres=()):
    """Three instruments that hold a note a bar at 120 qpm, and `extra` notes."""
    players = [(60, 0, 0, False), (40, 1, 33, False), (36, 2, 0, True)]
    notes = [(pitch, 2 * bar, 2 * bar + 2, *rest) for bar in range(bars) for pitch, *rest in players]
    return Piece("", np.array([*notes, *extra], NOTE), np.array([*tempos], TEMPO), np.array([*metres], METRE))


def record(data):
    file = io.BytesIO()
    RecordWriter(file).write(data)
    return file.getvalue()


def test_notes_and_windows_are_as_many_as_magentas(music, pieces):
    rows = csv.DictReader((music / "expected_windows.csv").read_text().splitlines())
    expected = {row["file"]: (int(row["notes"]), int(row["windows"])) for row in rows}
    assert {name: (len(piece.notes), len(windows(piece))) for name, piece in pieces.items()} == expected


def test_first_windows_are_magentas(music, pieces):
    for name, expected in json.loads((music / "expected_first_window.json").read_text()).items():
        assert windows(pieces[name])[0].T.tolist() == [expected[role] for role in ("melody", "bass", "drums")]


def test_magentas_records_hold_the_same_pieces_as_their_files(music, pieces):
    records = list(read_tfrecord(music / "eval.tfrecord"))
    assert len(records) == 7
    for piece in records:
        for field in ("notes", "tempos", "metres"):
            assert np.array_equal(getattr(piece, field), getattr(pieces[f"eval/{piece.name}"], field))


def test_a_folder_read_by_two_processes_and_its_tfrecord_give_the_same_choice(music, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(corpus, "_BYTES_PER_WORKER", 1)
    chosen, note = stored(music / "eval", tmp_path, 5, spread=True)
    assert note == "35 windows from 7 pieces"
    (tmp_path / "eval.gz").write_bytes(gzip.compress((music / "eval.tfrecord").read_bytes(), 1))
    for records in (music / "eval.tfrecord", tmp_path / "eval.gz"):
        assert np.array_equal(chosen, stored(records, tmp_path, 5, spread=True)[0])


def test_music_without_a_trio_is_refused(music, tmp_path):
    with pytest.raises(InputError, match=r"holds no trio \(skipped 4 without a trio: d_bunny.mid, "):
        stored(music / "no_trio", tmp_path, 5, spread=True)


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, 25),
        ({"tempos": [(40, 120)], "metres": [(40, 4, 4)]}, 25),
        ({"metres": [(40, 2, 2)]}, 5 + 5),
        ({"metres": [(0, 3, 4), (40, 4, 4)]}, 5),
        ({"tempos": [(40, 240)]}, 5 + 25),
        ({"tempos": [(0, 1e6)]}, 1009),
    ],
)
def test_a_piece_is_cut_where_tempo_or_metre_really_changes(changes, count):
    assert len(windows(trio(40, **changes))) == count


def test_a_line_keeps_the_highest_and_latest_note_in_range():
    extra = [(72, 0, 1, 0, 0, False), (120, 0, 2, 0, 0, False), (50, 0.25, 0.25, 0, 0, False)]
    assert windows(trio(16, *extra))[0, :17, 0].tolist() == [53, 0, 31, 1, *[0] * 12, 41]


def test_written_tokens_are_read_back(tmp_path):
    write_midi(tune(), tmp_path / "tune.mid")
    piece = read_midi(tmp_path / "tune.mid")
    assert windows(piece).dtype == np.int16
    assert np.array_equal(windows(piece), [tune()])
    assert set(piece.notes[["program", "is_drum"]].tolist()) == {(0, False), (33, False), (0, True)}


def test_silence_and_stray_note_offs_can_be_written(tmp_path):
    write_midi(np.tile([1, 0, 0], (256, 1)), tmp_path / "silence.mid")
    assert windows(read_midi(tmp_path / "silence.mid")).shape == (0, 256, 3)


def test_the_cap_takes_the_first_windows_or_spreads_them(tmp_path):
    write_midi(tune(40), tmp_path / "tune.mid")
    every, first, spread, uncapped = (
        stored(tmp_path / "tune.mid", tmp_path, *choice)[0].tolist()
        for choice in [(None, False), (5, False), (5, True), (99, True)]
    )
    assert len(every) == 25
    assert (first, uncapped) == (every[:5], every)
    assert len({every.index(window) for window in spread}) == 5
    assert spread != first


def test_files_are_found_at_any_depth_unless_hidden(tmp_path):
    folder = tmp_path / ".music"
    for name in ("b.MID", "a.mid/c.midi", "._b.mid", ".git/d.mid", "notes.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert corpus.files(folder) == [folder / "a.mid/c.midi", folder / "b.MID"]
    shutil.rmtree(folder)
    with pytest.raises(InputError, match="does not exist"):
        corpus.files(folder)
    with pytest.raises(InputError, match=r"is no \.mid"):
        corpus.files(tmp_path)


def test_corrupt_midi_files_are_skipped_and_named(tmp_path, tmp_path_factory):
    write_midi(tune(), tmp_path / "good.mid")
    write_midi(tune(8), tmp_path / "short.mid")
    whole = (tmp_path / "good.mid").read_bytes()
    damaged = [b"", b"words", whole[:20], whole[:-9], whole[:12] + bytes(2) + whole[14:], whole[::-1]]
    for number, content in enumerate(damaged):
        (tmp_path / f"{number}.mid").write_bytes(content)
        with pytest.raises(InputError, match=rf"{number}\.mid cannot be read as MIDI: \w"):
            read_midi(tmp_path / f"{number}.mid")
    (tmp_path / "link.mid").symlink_to("nowhere")
    (tmp_path / "huge.mid").write_bytes(whole + bytes(4 << 20))
    assert stored(tmp_path, tmp_path_factory.mktemp("stored"))[1] == (
        "1 window from 1 piece (skipped 7 unreadable: 0.mid, 1.mid, 2.mid, 3.mid, 4.mid, ...; "
        "1 too large: huge.mid; 1 without a trio: short.mid)"
    )


def test_a_piece_with_too_many_trios_is_refused_before_they_are_made():
    roles = [(60, 0, False), (40, 33, False), (36, 0, True)] * 40
    crowd = [(pitch, 0, 80, number, *rest) for number, (pitch, *rest) in enumerate(roles, 3)]
    with pytest.raises(InputError, match="over 1,000,000 windows"):
        windows(trio(40, *crowd))


NO_NOTES = record(b"\x20\x60")
FOREIGN = {
    "cut in the header": NO_NOTES[:5],
    "cut in the checksum": NO_NOTES[:-1],
    "text": b"These are not records.",
    "compressed": gzip.compress(NO_NOTES),
    "a changed bit": NO_NOTES.replace(b"\x20\x60", b"\x20\x61"),
    "a changed length": b"\x00" + NO_NOTES[1:],
    "tf.Example": record(b"\x0a\x00"),
    "no protobuf": record(b"\xff\xff"),
    "tempo of NaN": record(b"\x3a\x09\x11" + struct.pack("<d", np.nan)),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_damaged_or_foreign_record_is_refused(tmp_path, kind):
    (tmp_path / "music.tfrecord").write_bytes(NO_NOTES + FOREIGN[kind])
    with pytest.raises(InputError, match=r"music\.tfrecord is not a whole.*record 2"):
        stored(tmp_path / "music.tfrecord", tmp_path)


def test_the_sample_fills_a_batch_and_validates_on_other_tunes(tmp_path):
    folders = sample.write(tmp_path)
    train, valid = (stored(folders[split], tmp_path, 5, spread=True)[0] for split in ("train", "valid"))
    assert (len(train), len(valid)) == (260, 20)
    assert ((train >= 0) & (train < SIZES)).all()
    assert not {window.tobytes() for window in train} & {window.tobytes() for window in valid}


def test_the_parsers_are_imported_only_when_needed():
    code = f"import sys, {corpus.__name__}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "pretty_midi", "google.protobuf"} & set(loaded)
