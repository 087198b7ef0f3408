"""What the launcher tells its ranks, and how they answer. Free of TensorFlow."""

import base64
import json
import os
import sys
import threading
import zlib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

HANG_SECONDS = 120

_VARIABLE = "MGPU_JOB"
_PREFIX = "@mgpu "


class Device(BaseModel):
    """Where one rank runs: a GPU, or some of a host's cores."""

    memory: int
    """The allocator's limit, in bytes."""
    cores: list[int]
    cpu_quota: int | None = None
    """Its share of the host's quota, in cores. Under one, a rank runs fewer threads on any of its cores."""
    gpu: str | None = None
    """Its entry in CUDA_VISIBLE_DEVICES."""
    uuid: str | None = None
    kind: str = ""
    """A GPU's product name and compute capability, which decide what code is compiled for it."""
    host: str = ""
    route: str = ""
    """To its host, as `mgpu.cluster.remote` takes it. Empty for the launcher's."""
    task: str = ""
    """The route to the task of srun that alone may use it."""
    environment: dict[str, str] = {}
    """Defaults for its rank."""
    data: Path | None = None
    """Where its host keeps the prepared data."""

    @property
    def threads(self) -> int:
        return min(len(self.cores), self.cpu_quota or len(self.cores))


class Job(BaseModel):
    """All that the launcher tells the ranks when it starts them."""

    run: Path
    data: Path
    devices: list[Device]
    transport: str
    steps: int | None
    profile: bool = False
    hang_seconds: int = HANG_SECONDS
    """How long a rank may be silent or idle before it counts as frozen."""
    script: dict[str, Any] | None = None
    """A user's program in place of a recipe: its `words`, its `folder`, and whether it uses `horovod`."""

    def log(self, rank: int) -> Path:
        return self.run / "logs" / f"rank-{rank}.log"

    def with_memory(self, limit: int) -> Self:
        """The job with another limit for each allocator."""
        devices = [device.model_copy(update={"memory": limit}) for device in self.devices]
        return self.model_copy(update={"devices": devices})

    def environment(self) -> dict[str, str]:
        """Passed this way, no path is ever parsed as part of a command. A variable holds 128 KiB."""
        return {_VARIABLE: base64.b64encode(zlib.compress(self.model_dump_json().encode())).decode()}

    @classmethod
    def from_environment(cls) -> Self:
        return cls.model_validate_json(zlib.decompress(base64.b64decode(os.environ[_VARIABLE])))


class Reporter:
    """Sends events up the process's standard output, and all else that it prints to a log."""

    def __init__(self, log: Path) -> None:
        self._pipe, self._lock = os.dup(1), threading.RLock()
        with log.open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())

    def __call__(self, kind: str, **facts: Any) -> None:
        with self._lock:
            os.write(self._pipe, f"{_PREFIX}{json.dumps({'kind': kind, **facts})}\n".encode())


def parse_event(line: str) -> dict[str, Any] | None:
    try:
        return json.loads(line.removeprefix(_PREFIX)) if line.startswith(_PREFIX) else None
    except ValueError:  # A rank that is killed can leave half a line.
        return None
