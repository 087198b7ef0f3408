"""A piece of music as arrays, read from a MIDI file or from Magenta's NoteSequence records."""

import functools
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from mgpu.data.sources import opened
from mgpu.errors import InputError

_LARGEST_MIDI = 4 << 20
_LARGEST_RECORD = 64 << 20


class TooLarge(InputError):
    """A piece that is past a limit, though it may be sound."""


_SCHEMA = {
    "Note": {
        1: "int32 pitch",
        3: "double start_time",
        4: "double end_time",
        7: "int32 instrument",
        8: "int32 program",
        9: "bool is_drum",
    },
    "Tempo": {1: "double time", 2: "double qpm"},
    "Metre": {1: "double time", 2: "int32 numerator", 3: "int32 denominator"},
    "Sequence": {
        2: "bytes filename",
        4: "int32 ticks",
        5: "Metre metres",
        7: "Tempo tempos",
        8: "Note notes",
    },
}
"""The part of NoteSequence that is used, by field number. A field that holds messages is repeated."""

# Arrays have the same fields. Times are in seconds, and qpm is quarter notes a minute.
NOTE, TEMPO, METRE = (
    np.dtype([(name, kind) for kind, name in map(str.split, _SCHEMA[message].values())])
    for message in ("Note", "Tempo", "Metre")
)


@dataclass(frozen=True, eq=False)
class Piece:
    """A piece of music, as arrays of NOTE, TEMPO and METRE in any order."""

    name: str
    notes: np.ndarray
    tempos: np.ndarray
    metres: np.ndarray

    def __post_init__(self) -> None:
        start, end, pitch = self.notes["start_time"], self.notes["end_time"], self.notes["pitch"]
        amounts = np.concatenate([start, end, self.tempos["time"], self.tempos["qpm"], self.metres["time"]])
        sane_amounts = ((amounts >= 0) & (amounts < 1e12)).all()
        if not sane_amounts or ((end < start) | (pitch < 0) | (pitch > 127)).any():
            raise ValueError("a time, tempo or pitch is out of range")


def _table(items: Iterable[object], kind: np.dtype) -> np.ndarray:
    return np.fromiter(map(attrgetter(*kind.names or ()), items), kind)


def read_midi(path: Path) -> Piece:
    import pretty_midi

    if not os.path.isfile(path):
        raise InputError(f"There is no MIDI file {path}.")
    if path.stat().st_size > _LARGEST_MIDI:
        raise TooLarge(f"{path} is over the limit of {_LARGEST_MIDI >> 20} MiB for a MIDI file.")
    try:
        # It warns of tempo events outside the first track, which are common and which Magenta ignores too.
        with warnings.catch_warnings(action="ignore"):
            midi = pretty_midi.PrettyMIDI(str(path))
        notes = [
            (note.pitch, note.start, note.end, number, instrument.program, instrument.is_drum)
            for number, instrument in enumerate(midi.instruments)
            for note in instrument.notes
        ]
        tempos = np.fromiter(zip(*midi.get_tempo_changes(), strict=True), TEMPO)
        return Piece(path.name, np.array(notes, NOTE), tempos, _table(midi.time_signature_changes, METRE))
    except Exception as error:  # The parser has no error of its own: damage surfaces as almost any kind.
        reason = str(error).rstrip(".") or "it ends too soon"
        raise InputError(f"{path} cannot be read as MIDI: {reason}. Export or copy it again.") from None


@functools.cache
def _note_sequence() -> Any:
    """The message's class, built here because generated code is tied to a version of protobuf."""
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="music.proto", syntax="proto3")
    for message, fields in _SCHEMA.items():
        add = file.message_type.add(name=message).field.add
        for number, field in fields.items():
            kind, name = field.split()
            if kind in _SCHEMA:
                add(name=name, number=number, type_name=kind, label="LABEL_REPEATED")
            else:
                add(name=name, number=number, type=f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])["Sequence"]


def _records(path: Path) -> Iterator[bytes]:
    """A record is an 8-byte length and the data, each followed by its masked CRC-32C."""
    import google_crc32c

    def checked(size: int) -> bytes:
        content, stored = file.read(size), file.read(4)
        if len(stored) < 4:
            raise ValueError("it runs past the end of the file")
        crc = google_crc32c.value(content)
        if ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 != int.from_bytes(stored, "little"):
            raise ValueError("its checksum is wrong")
        return content

    with opened(path) as file:
        while file.peek(1):
            if (length := int.from_bytes(checked(8), "little")) > _LARGEST_RECORD:
                raise ValueError(f"it is over {_LARGEST_RECORD >> 20} MiB")
            yield checked(length)


def _piece(record: bytes, unnamed: str) -> Piece:
    sequence = _note_sequence().FromString(record)
    # Other messages, tf.Example among them, parse without complaint as a sequence of unknown fields.
    if not (sequence.ticks or sequence.tempos or sequence.notes):
        raise ValueError("it holds something else")
    return Piece(
        sequence.filename.decode(errors="replace") or unnamed,
        _table(sequence.notes, NOTE),
        _table(sequence.tempos, TEMPO),
        _table(sequence.metres, METRE),
    )


def read_tfrecord(path: Path) -> Iterator[Piece]:
    from google.protobuf.message import DecodeError

    number = 1
    try:
        for record in _records(path):
            yield _piece(record, f"record {number}")
            number += 1
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (DecodeError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole TFRecord of NoteSequences (record {number:,}: {error}). "
            "Copy it again, or give the folder of MIDI files."
        ) from None
