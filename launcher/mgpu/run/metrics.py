"""A run's record: metrics.jsonl and TensorBoard events."""

import json
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from mgpu.files import write_whole

_PLOTTED = ("loss", "learning_rate", "gradient_norm", "seconds")


def _happened(line: bytes, step: int, validated_step: int) -> bool:
    try:
        record = json.loads(line)
        return record["step"] <= (validated_step if "valid_loss" in record else step)
    except (ValueError, KeyError, TypeError):  # What a crash or a full disk left of a line.
        return False


class Metrics:
    """Appends each step's and each validation's figures to both logs."""

    def __init__(self, run: Path, step: int, validated_step: int, plotted: bool = True) -> None:
        """What came after these steps is redone, so it moves to a file of its own.

        Only a run that is `plotted` gets TensorBoard's log.
        """
        path = run / "metrics.jsonl"
        kept, undone = list[bytes](), list[bytes]()
        for line in path.read_bytes().splitlines() if path.is_file() else []:
            (kept if _happened(line, step, validated_step) else undone).append(line + b"\n")
        if undone:
            with (run / "logs" / "undone-metrics.jsonl").open("ab") as file:
                file.writelines(undone)
        write_whole(path, b"".join(kept))
        self._file = path.open("a", buffering=1)
        self._board: RecordWriter | None = None
        if plotted:
            self._open_board(run, step)

    def _open_board(self, run: Path, step: int) -> None:
        # TensorBoard's own writer fails on another thread, and calls a full disk a lack of memory.
        (run / "tensorboard").mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{secrets.token_hex(4)}"
        self._board = RecordWriter((run / "tensorboard" / name).open("xb"))
        self._plot(file_version="brain.Event:2")
        self._plot(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def _plot(self, **fields: Any) -> None:
        assert self._board
        self._board.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._board.flush()

    def write(self, record: dict[str, Any]) -> None:
        self._file.write(json.dumps(record) + "\n")
        if self._board is None:
            return
        values = [
            Summary.Value(tag=key, simple_value=value)
            for key, value in record.items()
            if (key in _PLOTTED or key.startswith("valid_")) and value is not None
        ]
        self._plot(step=record["step"], summary=Summary(value=values))

    def sync(self) -> None:
        """Puts the lines on the disk, since the steps before a checkpoint are never redone."""
        with suppress(OSError, ValueError):  # The checkpoint matters more, also after `close`.
            os.fsync(self._file.fileno())

    def close(self) -> None:
        for output in filter(None, (self._file, self._board)):
            with suppress(OSError):  # It would hide the error that ends the run.
                output.close()
