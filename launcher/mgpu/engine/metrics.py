"""A run's record: metrics.jsonl and TensorBoard events."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from mgpu.checkpoints import Progress
from mgpu.files import write_whole

_PLOTTED = ("loss", "learning_rate", "gradient_norm", "seconds")


class Metrics:
    def __init__(self, run: Path, progress: Progress) -> None:
        """Drops what was recorded after the checkpoint that `progress` comes from, since it is redone."""

        def happened(line: str) -> bool:
            try:
                record = json.loads(line)
                return record["step"] <= (
                    progress.validated_step if "valid_loss" in record else progress.step
                )
            except (ValueError, KeyError, TypeError):  # What a crash or a full disk left of a line.
                return False

        path = run / "metrics.jsonl"
        lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
        write_whole(path, "".join(f"{line}\n" for line in lines if happened(line)))
        self._file = path.open("a", buffering=1)
        self._board = EventFileWriter(str(run / "tensorboard"), max_queue_size=1000, flush_secs=10)
        restart = SessionLog(status=SessionLog.START)
        self._board.add_event(Event(wall_time=time.time(), step=progress.step + 1, session_log=restart))

    def write(self, record: dict[str, Any]) -> None:
        self._file.write(json.dumps(record) + "\n")
        values = [
            Summary.Value(tag=key, simple_value=value)
            for key, value in record.items()
            if (key in _PLOTTED or key.startswith("valid_")) and value is not None
        ]
        self._board.add_event(
            Event(wall_time=time.time(), step=record["step"], summary=Summary(value=values))
        )

    def close(self) -> None:
        for output in (self._file, self._board):
            with suppress(OSError):  # It would hide the error that ends the run.
                output.close()
