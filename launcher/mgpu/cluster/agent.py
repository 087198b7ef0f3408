"""The far end of `remote.call`: runs one program, and ends it when the caller falls silent."""

import contextlib
import json
import os
import sys

from mgpu.cluster.reaper import run_and_reap
from mgpu.cluster.remote import EXIT


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    os.dup2(1, 2)
    for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:  # srun's MPI set them.
        del os.environ[name]
    os.environ.update(request["environment"])
    with contextlib.suppress(OSError):  # The launcher says so, if the job needs a file that is not here.
        os.chdir(request["folder"])
    status = run_and_reap(request["command"], request["patience"])
    os.write(1, b"\n%b%d\n" % (EXIT, status))


if __name__ == "__main__":
    main()
