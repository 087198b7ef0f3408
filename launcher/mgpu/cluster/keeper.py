"""Runs a command so that none of its descendants outlives it or the launcher, even after SIGKILL.

The launcher holds this process's standard input. A byte on it asks the ranks to save and stop. Its end,
which the kernel signals however the launcher dies, kills them all.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import subprocess
import sys

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SYS_PIDFD_GETFD = 438


def _confine(pid: int) -> bool:
    """Binds mpirun's control ports to the loopback device. Returns whether they are all open by now.

    It listens on every interface, without authentication, and has no setting against that. Docker's
    default profile refuses this call, but does not publish the ports either.
    """
    try:
        process = psutil.Process(pid)
        started = bool(process.children())
        for port in process.net_connections("tcp"):
            if port.status == psutil.CONN_LISTEN and port.laddr and port.laddr[0] in ("0.0.0.0", "::"):
                with open(os.pidfd_open(pid)) as handle:
                    copy = ctypes.CDLL(None).syscall(_SYS_PIDFD_GETFD, handle.fileno(), port.fd, 0)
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


def main(command: list[str]) -> int:
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans come here, where they can be found.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0),
    )
    confined = False
    try:
        while child.poll() is None:
            confined = confined or _confine(child.pid)
            if select.select([0], [], [], 0.1 if confined else 0.005)[0]:
                if not os.read(0, 1):
                    child.terminate()  # Lets mpirun remove its shared-memory files.
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.wait(2)
                    return 1
                child.send_signal(signal.SIGUSR1)  # Forwarded to the ranks. SIGTERM would kill them.
        return child.returncode
    finally:
        _kill_descendants()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
