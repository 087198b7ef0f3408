"""Runs a program on another host, or in another task of srun, for as long as this process lives.

A route is `ssh://[user@]host[:port]`, `srun://node` or `task://address:port`. At its far end runs
`mgpu.cluster.agent`, which reads the command and the environment from its input, so no shell ever sees them.
As a program, this is what mpirun calls in place of ssh.
"""

import contextlib
import json
import os
import pwd
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import IO, Any

ROUTES, TASK_KEY = "MGPU_ROUTES", "MGPU_TASK_KEY"
EXIT = b"@exit "
PYTHON = [sys.executable, "-P", "-m"]

_HOSTS_OWN = re.compile(
    r"(HOME|USER|LOGNAME|SHELL|HOSTNAME|TMPDIR|DISPLAY|\w+_VISIBLE_DEVICES|(SSH|SLURMD?|SRUN|XDG)_\w+)$"
)
_MPIRUNS_OWN = ("_if_include", "_tmpdir_base")
_NEEDED_TO_START = ("PYTHONPATH", "LD_LIBRARY_PATH")
_NAMES_THE_JOB = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTER_NAME")


def _starter(route: str, patience: float) -> list[str]:
    needed = [f"{name}={os.environ[name]}" for name in _NEEDED_TO_START if name in os.environ]
    agent = [*PYTHON, "mgpu.cluster.agent"]
    if route.startswith("srun://"):
        # Options inherited from the job, such as tasks for each node, would contradict these.
        inherited = [n for n in os.environ if n.startswith(("SLURM_", "SRUN_")) and n not in _NAMES_THE_JOB]
        step = "--nodes=1 --ntasks=1 --overlap --whole --mpi=none --cpu-bind=none --job-name=mgpu --quiet"
        node = f"--nodelist={route.removeprefix('srun://')}"
        return ["env", *(f"--unset={name}" for name in inherited), "srun", *step.split(), node, *agent]
    settings = {
        "BatchMode": "yes",
        "ConnectTimeout": 20,
        "ServerAliveInterval": max(round(patience / 4), 1),
        "ServerAliveCountMax": 3,
    }
    options = [f"-o{key}={value}" for key, value in settings.items()]
    return ["ssh", "-T", "-x", *options, route, shlex.join(["env", *needed, *agent])]


@contextlib.contextmanager
def _connection(route: str, patience: float) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    if route.startswith("task://"):
        address, port = route.removeprefix("task://").split(":")
        with socket.create_connection((address, int(port)), patience) as link:
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * patience))
            link.sendall(os.environ[TASK_KEY].encode())
            yield link.makefile("wb"), link.makefile("rb")
    else:
        command, pipe = _starter(route, patience), subprocess.PIPE
        starter = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
        assert starter.stdin and starter.stdout
        yield starter.stdin, starter.stdout


def call(route: str, command: list[str], patience: float, more: dict[str, str]) -> tuple[int | None, str]:
    """Copies the program's output to this one's. Returns its status, or None and why the route failed.

    Each end gives the other up after `patience` seconds of silence. SIGUSR1 is passed on.
    """
    shared = {name: value for name, value in os.environ.items() if not _HOSTS_OWN.match(name)}
    request = {"command": command, "environment": shared | more, "folder": os.getcwd(), "patience": patience}
    saves, status, last = list[bool](), None, deque[bytes](maxlen=3)
    signal.signal(signal.SIGUSR1, lambda *_: saves.append(True))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to all, and the ranks still have to save.

    def beat(orders: IO[bytes]) -> None:
        message = f"{json.dumps(request)}\n".encode()
        with contextlib.suppress(OSError, ValueError):
            while True:
                orders.write(message)
                orders.flush()
                time.sleep(0.25)
                message = b"s" if saves and saves.pop() else b"."

    try:
        with _connection(route, patience) as (orders, output):
            threading.Thread(target=beat, args=[orders], daemon=True).start()
            for line in output:
                if line.startswith(EXIT):
                    status = int(line.removeprefix(EXIT))
                else:
                    last.append(line)
                    os.write(1, line)
    except OSError as error:
        last.append(str(error).encode())
    reasons = b" ".join(line for line in last if not line.startswith(b"@")).decode(errors="replace")
    return status, " ".join(reasons.split())


def announce(kind: str, **facts: Any) -> None:
    """An event for the launcher, as `job.Reporter` writes them, without its imports."""
    os.write(1, f"\n@mgpu {json.dumps({'kind': kind, **facts})}\n".encode())


def routes(hosts: dict[str, tuple[str, dict[str, str]]], patience: float) -> dict[str, str]:
    """The environment in which this program knows each host's route and own variables."""
    return {ROUTES: json.dumps({"hosts": hosts, "patience": patience})}


def main(host: str, *words: str) -> None:
    """With `--` before them the words are a command. Otherwise they are a line for the shell, as for ssh."""
    known = json.loads(os.environ[ROUTES])
    route, more = known["hosts"][host]
    shell = pwd.getpwuid(os.getuid()).pw_shell or "/bin/sh"
    # mpirun passes on settings that hold only for its own host, each as a flag, a name and a value.
    local = {n + i for n, word in enumerate(words) if word.endswith(_MPIRUNS_OWN) for i in (-1, 0, 1)}
    line = " ".join(word for n, word in enumerate(words) if n not in local)
    command = list(words[1:]) if words[0] == "--" else [shell, "-c", line]
    status, reason = call(route, command, known["patience"], more)
    if status is None:
        announce("lost", host=host, reason=reason)
    os._exit(255 if status is None else status & 255)


if __name__ == "__main__":
    main(*sys.argv[1:])
