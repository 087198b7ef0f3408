"""A launch that srun starts once for each task. Task 0 is the launcher, and the others run programs for it.

They meet once through Slurm's MPI. The ranks get a world of their own, because Slurm ends a whole step
when a member of its world dies, which would rule out every restart.
"""

import contextlib
import hmac
import os
import re
import secrets
import select
import signal
import socket
import subprocess
import sys
import threading

from mgpu.cluster import mpi, network, slurm
from mgpu.cluster.hosts import Entry
from mgpu.cluster.remote import PYTHON, TASK_KEY
from mgpu.errors import InputError

_entries: list[Entry] = []
_lifelines: list[socket.socket] = []


def entries() -> list[Entry]:
    """An entry for each task, once they have met."""
    return _entries


def _refusal(message: str) -> InputError:
    if os.environ["SLURM_PROCID"] != "0":
        sys.exit(InputError.exit_status)  # Task 0 says why.
    return InputError(message)


def _apart(count: int) -> InputError:
    return _refusal(
        f"srun started {count} tasks that MPI cannot join, so each would train alone. "
        f"Use `srun --mpi={mpi.slurm_plugin()[0]}`, or call mgpu once from the batch script, without srun."
    )


def _meet(count: int) -> tuple[int, socket.socket]:
    """Fills in the entries and the key. Returns this task's number, and where it listens."""
    if mpi.slurm_plugin()[1] not in os.environ:
        raise _apart(count)
    before, own, name = dict(os.environ), network.interfaces(), socket.gethostname()
    alone = os.environ["SLURM_STEP_NUM_NODES"] == "1"
    os.environ.update(mpi.meeting_environment(None if alone else [i.name for i in network.usable(own)]))
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size != count:
        raise _apart(count)
    if any(words != sys.argv[1:] for words in world.allgather(sys.argv[1:])):
        raise _refusal(
            "The tasks of one srun make one run, but these have different arguments. "
            "For a separate run in each task, add --hosts localhost."
        )
    hosts = dict(world.allgather((name, own)))
    listener = socket.create_server(("127.0.0.1" if alone else network.choose(hosts)[name].address, 0))
    route = "task://{}:{}".format(*listener.getsockname()) if world.rank else ""
    _entries.extend(Entry(*pair) for pair in world.allgather((name, route)))
    task, key = world.rank, world.bcast(secrets.token_hex(32))
    MPI.Finalize()
    os.environ.clear()
    os.environ.update(before)
    os.environ[TASK_KEY] = key
    return task, listener


def _answer(link: socket.socket, done: int) -> None:
    key = os.environ[TASK_KEY].encode()
    with link, contextlib.suppress(OSError):
        link.settimeout(20)
        given = b"".join(link.recv(1) for _ in key)
        if not hmac.compare_digest(given, key):
            return
        link.settimeout(None)
        if link.recv(1, socket.MSG_PEEK) == b"{":
            subprocess.run([*PYTHON, "mgpu.cluster.agent"], stdin=link.fileno(), stdout=link.fileno())
            link.shutdown(socket.SHUT_WR)
            while link.recv(4096):  # Closing with unread bytes would drop the unsent ones.
                pass
        else:  # The launcher's lifeline, on which nothing arrives before its end.
            os.write(done, b".")


def _serve(listener: socket.socket) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # Task 0 gets them too, and decides.
        signal.signal(number, lambda *_: None)
    ended, done = os.pipe()
    while ended not in select.select([listener.fileno(), ended], [], [])[0]:
        threading.Thread(target=_answer, args=[listener.accept()[0], done]).start()


def join(hosts: str | None) -> None:
    """Returns in the launcher. Other tasks exit when it does. With --hosts localhost, each is alone."""
    if (count := slurm.step_tasks()) == 1 or re.fullmatch(r"localhost(:\d+)?", hosts or ""):
        return
    task, listener = _meet(count)
    with listener:
        if task:
            _serve(listener)
            sys.exit(0)
    for entry in _entries[1:]:
        address, port = entry.route.removeprefix("task://").split(":")
        _lifelines.append(socket.create_connection((address, int(port))))
        _lifelines[-1].sendall(os.environ[TASK_KEY].encode())
