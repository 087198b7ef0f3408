"""Runs a command so that none of its descendants outlives it or the launcher, even after SIGKILL.

The launcher holds this process's standard input. An `s` on it asks the ranks to save and stop. Its end,
which the kernel signals however the launcher dies, kills them all. On another host, so does silence.
"""

import contextlib
import ctypes
import errno
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psutil

from mgpu.cluster.remote import ROUTES, announce

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SYS_PIDFD_GETFD = 438
_LIBC = ctypes.CDLL(None, use_errno=True)
_EXPOSED = (
    "mpirun's control port is open to this container's network. "
    "Run with --network none or --cap-add SYS_PTRACE."
)


def _confine(pid: int) -> bool:
    """Binds mpirun's control ports to the loopback device. Returns whether they are all open by now.

    It listens on every interface, without authentication, and has no setting against that.
    """
    try:
        process = psutil.Process(pid)
        started = bool(process.children())
        for port in process.net_connections("tcp"):
            if port.status == psutil.CONN_LISTEN and port.laddr and port.laddr[0] in ("0.0.0.0", "::"):
                with open(os.pidfd_open(pid)) as handle:
                    copy = _LIBC.syscall(_SYS_PIDFD_GETFD, handle.fileno(), port.fd, 0)
                if copy < 0 and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS):  # Docker forbids the call.
                    announce("note", text=_EXPOSED)
                with socket.socket(fileno=copy) as listener:
                    if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except (OSError, ValueError, psutil.Error):
        return True
    return started


def _kill_descendants() -> None:
    while family := psutil.Process().children(recursive=True):
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()


def run_and_reap(command: list[str], patience: float | None = None) -> int:
    """`patience` is for a caller on another host, which writes to the input all the time."""
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans come here, where they can be found.
    # A scheduler or systemd may signal every process, or all but the launcher. The ranks must live to save.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: announce("signal", number=number))
    ending = signal.SIGINT  # mpirun is kept deaf to SIGTERM, upon which it would kill the ranks.

    def prepare() -> None:
        _LIBC.prctl(_PR_SET_PDEATHSIG, ending, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])

    # Open MPI names its folder by its process id, and cannot start where a killed one has left that behind.
    scratch = tempfile.TemporaryDirectory(prefix="mgpu-")
    environment = os.environ | {"PRTE_MCA_prte_tmpdir_base": scratch.name}
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, preexec_fn=prepare)
    confined, heard = ROUTES in os.environ or patience is not None, time.monotonic()
    try:
        while child.poll() is None:
            confined = confined or _confine(child.pid)
            if select.select([0], [], [], 0.1 if confined else 0.005)[0]:
                orders, heard = os.read(0, 4096), time.monotonic()
            else:
                orders = b"" if patience and time.monotonic() - heard > patience else b"."
            if not orders:
                child.send_signal(ending)  # Lets mpirun remove its shared-memory files.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(2)
                return 1
            if b"s" in orders:
                child.send_signal(signal.SIGUSR1)  # Forwarded to the ranks. SIGTERM would kill them.
        return child.returncode
    finally:
        _kill_descendants()
        scratch.cleanup()


if __name__ == "__main__":
    sys.exit(run_and_reap(sys.argv[1:]))
