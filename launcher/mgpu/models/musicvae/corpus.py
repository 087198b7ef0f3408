"""A collection of music as one flat array of trio windows."""

import functools
import multiprocessing
import os
import signal
import threading
import zlib
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from mgpu.data.order import scramble
from mgpu.data.sources import Skipped, files_in
from mgpu.errors import InputError
from mgpu.models.musicvae.notes import Piece, read_midi, read_tfrecord
from mgpu.models.musicvae.trios import BARS, windows

_MIDI = (".mid", ".midi")
_BYTES_PER_WORKER = 200_000
"""About as much MIDI as is read in the time that a process takes to start."""


def files(source: Path) -> list[Path]:
    """The MIDI files at any depth of a folder, or else the one MIDI or TFRecord file."""
    return files_in(source, _MIDI)


def _choose(piece: Piece, most: int | None, spread: bool) -> np.ndarray:
    found = windows(piece)
    if not spread or most is None:
        return found[:most]
    return found[np.sort(np.argsort(scramble(np.arange(len(found)), zlib.crc32(found.data)))[:most])]


def _read(path: Path, most: int | None, spread: bool) -> np.ndarray | None:
    try:
        return _choose(read_midi(path), most, spread)
    except InputError:
        return None


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends with it: the workers of a killed pool would wait for ever."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _pieces(source: Path, most: int | None, spread: bool) -> Generator[tuple[str, np.ndarray | None]]:
    """Each piece's name and chosen windows, which are None if it is unreadable."""
    if source.is_file():
        pieces = [read_midi(source)] if source.suffix.lower() in _MIDI else read_tfrecord(source)
        yield from ((piece.name, _choose(piece, most, spread)) for piece in pieces)
        return
    paths = files(source)
    names = [str(path.relative_to(source)) for path in paths]
    read = functools.partial(_read, most=most, spread=spread)
    workers = min(
        len(os.sched_getaffinity(0)), sum(path.stat().st_size for path in paths) // _BYTES_PER_WORKER
    )
    if workers < 2:
        yield from zip(names, map(read, paths), strict=True)
        return
    # Spawned, since a fork is unsafe once TensorFlow or MPI has started threads.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield from zip(names, pool.map(read, paths), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def store(source: Path, target: Path, most: int | None, spread: bool) -> str:
    """Streams the windows into one raw int16 file. Returns a line that says how much of the source is used.

    A piece gives at most `most`: its first, or if `spread` a choice that depends only on its music.
    """
    counts: list[int] = []
    skipped = Skipped()
    with target.open("wb") as file, closing(_pieces(source, most, spread)) as pieces:
        for name, chosen in pieces:
            if chosen is None:
                skipped.add("unreadable", name)
            elif not len(chosen):
                skipped.add("without a trio", name)
            else:
                file.write(chosen.tobytes())
                counts.append(len(chosen))
    if not counts:
        raise InputError(
            f"{source} holds no trio{skipped}. Give music with {BARS} bars of 4/4 at one tempo in which "
            "a melody (programs 0 to 31), a bass (32 to 39) and drums all play."
        )
    return f"{_count(sum(counts), 'window')} from {_count(len(counts), 'piece')}{skipped}"
