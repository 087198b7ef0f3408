"""Lines in groups to work on together, without waiting for input that has not arrived."""

import os
import queue
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mgpu.data.lines import given_sentences

_PATIENCE = 0.1
"""Seconds for which a line from a pipe or a terminal waits for others to join it."""

Sentence = list[str]


def sentence_groups(paths: Sequence[Path], size: int) -> Iterator[list[Sentence]]:
    """The lines of the files or of standard input, at most `size` at a time.

    If a line cannot be read, those before it are still given, and the error follows.
    """
    sources: Sequence[Path | int] = paths or [0]
    stored = all(stat.S_ISREG(os.stat(source).st_mode) for source in sources)
    arrived: queue.Queue[Sentence | Exception | None] = queue.Queue(size)
    threading.Thread(target=_read, args=(given_sentences(paths), arrived), daemon=True).start()
    while True:
        group: list[Sentence] = []
        item = arrived.get()
        deadline = time.monotonic() + _PATIENCE
        while isinstance(item, list):
            group.append(item)
            if len(group) == size:
                break
            try:
                item = arrived.get(timeout=None if stored else max(deadline - time.monotonic(), 0))
            except queue.Empty:
                break
        if group:
            yield group
        if isinstance(item, Exception):
            raise item
        if item is None:
            return


def _read(lines: Iterable[Sentence], arrived: "queue.Queue[Sentence | Exception | None]") -> None:
    """Ends with None, or with the error that stopped it."""
    try:
        for line in lines:
            arrived.put(line)
    except Exception as error:
        arrived.put(error)
    else:
        arrived.put(None)
