"""A collection of music as one flat array of trio windows."""

import functools
import multiprocessing
import os
import signal
import threading
import zlib
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from mgpu.data.order import scramble
from mgpu.data.sources import Skipped, files_in, in_order
from mgpu.errors import InputError
from mgpu.limits import core_count
from mgpu.models.musicvae.notes import Piece, TooLarge, read_midi, read_tfrecord
from mgpu.models.musicvae.trios import BARS, windows
from mgpu.units import counted

_MIDI = (".mid", ".midi")
_BYTES_PER_WORKER = 200_000
"""About as much MIDI as is read in the time that a process takes to start."""


def files(source: Path, skipped: Skipped | None = None) -> list[Path]:
    """The MIDI files at any depth of a folder, or else the one MIDI or TFRecord file."""
    return files_in(source, _MIDI, skipped)


def _choose(piece: Piece | Path, most: int | None, spread: bool) -> np.ndarray | str:
    """The windows to use, or the reason to skip the piece."""
    try:
        found = windows(read_midi(piece) if isinstance(piece, Path) else piece)
    except InputError as error:
        return "too large" if isinstance(error, TooLarge) else "unreadable"
    if not len(found):
        return "without a trio"
    if not spread or most is None:
        return found[:most]
    return found[np.sort(np.argsort(scramble(np.arange(len(found)), zlib.crc32(found.data)))[:most])]


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends with it: the workers of a killed pool would wait for ever."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _pieces(
    source: Path, choose: Callable[[Piece | Path], np.ndarray | str], skipped: Skipped
) -> Generator[tuple[str | Path, np.ndarray | str]]:
    """Each piece's name, and what `choose` makes of it."""
    if source.is_file():
        pieces = [read_midi(source)] if source.suffix.lower() in _MIDI else read_tfrecord(source)
        yield from ((piece.name, choose(piece)) for piece in pieces)
        return
    paths = files(source, skipped)
    size = sum(map(os.path.getsize, filter(os.path.exists, paths)))
    if (workers := min(core_count(), size // _BYTES_PER_WORKER)) < 2:
        yield from ((path.relative_to(source), choose(path)) for path in paths)
        return
    # Spawned, since a fork is unsafe once TensorFlow or MPI has started threads.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield from ((path.relative_to(source), chosen) for path, chosen in in_order(pool, choose, paths))
    finally:
        pool.shutdown(cancel_futures=True)


def store(source: Path, target: Path, most: int | None, spread: bool) -> str:
    """Streams the windows into one raw int16 file. Returns a line that says how much of the source is used.

    A piece gives at most `most`: its first, or if `spread` a choice that depends only on its music.
    """
    counts: list[int] = []
    skipped, choose = Skipped(), functools.partial(_choose, most=most, spread=spread)
    with target.open("wb") as file, closing(_pieces(source, choose, skipped)) as pieces:
        for name, chosen in pieces:
            if isinstance(chosen, str):
                skipped.add(chosen, name)
            else:
                file.write(chosen.tobytes())
                counts.append(len(chosen))
    if not counts:
        raise InputError(
            f"{source} holds no trio{skipped}. Give music with {BARS} bars of 4/4 at one tempo in which "
            "a melody (programs 0 to 31), a bass (32 to 39) and drums all play."
        )
    return f"{counted(sum(counts), 'window')} from {counted(len(counts), 'piece')}{skipped}"
