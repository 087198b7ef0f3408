"""Real disks that fill up: small ones in memory, which only the command under test can see."""

import errno
import os
import subprocess
import sys

import pytest

from helpers import COMMAND, records, sets
from mgpu.errors import DiskFull
from mgpu.files import filling
from mgpu.run.checkpoints import Checkpoints
from test_faults import SAVING, fault


def on_a_small_disk(folder, size, command, first=":", **options):
    """`first` is a shell command that runs in the new disk."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs user and mount namespaces")
    folder.mkdir()
    script = f'mount -t tmpfs -o size={size} disk "$0" && (cd "$0" && {first}) && exec "$@"'
    words = [*unshare, "sh", "-c", script, folder, *command]
    return subprocess.run([*map(str, words)], capture_output=True, text=True, **options)


def test_a_run_folder_that_fills_is_named_and_the_steps_are_saved_where_there_is_room(tmp_path):
    disk, elsewhere = tmp_path / "disk", tmp_path / "elsewhere"
    elsewhere.mkdir()
    environment = os.environ | fault(tmp_path, "fill:1:3") | {"FILLER": str(disk / "filler")}
    launch = [*COMMAND, *SAVING, *sets("train.checkpoint_every=100000"), "--out", disk / "run"]
    first = "mkdir run && touch run/run.json run/.lock && ln -s ../../elsewhere run/checkpoints"
    result = on_a_small_disk(disk, "1m", launch, first, env=environment)
    assert result.returncode == 1 and f"Cannot write to {disk / 'run'}: No space left" in result.stderr
    assert "out of memory" not in result.stderr and "Restarting" not in result.stderr
    assert Checkpoints(elsewhere).latest().step >= 2


def test_a_full_cache_is_named(tmp_path):
    environment = os.environ | {"MGPU_CACHE": str(tmp_path / "cache")}
    launch = [*COMMAND, "launch", "lstm_lm", "--out", tmp_path / "run"]
    result = on_a_small_disk(tmp_path / "cache", "8k", launch, env=environment)
    assert result.returncode == 1 and f"Cannot write to {tmp_path / 'cache'}" in result.stderr
    assert "MGPU_CACHE" in result.stderr and not records(tmp_path / "run")


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        OSError("4096 requested and 12 written"),
        RuntimeError("variables/part-0; No space left on device [Op:SaveV2]"),
    ],
)
def test_each_librarys_words_for_a_full_disk_are_known(tmp_path, error):
    with pytest.raises(DiskFull, match=f"Cannot write to {tmp_path}"), filling(tmp_path):
        raise error
    with pytest.raises(FileNotFoundError), filling(tmp_path):
        (tmp_path / "missing").read_text()


def test_half_a_recipe_is_not_left_behind(tmp_path):
    disk = tmp_path / "disk"
    command = ["sh", "-c", '"$@"; ls -A "$0"', disk, *COMMAND, "init", "--out", disk / "recipe.yaml"]
    result = on_a_small_disk(disk, "4k", command)
    assert f"Cannot write to {disk / 'recipe.yaml'}" in result.stderr and result.stdout == ""


def test_output_that_finds_no_room_does_not_end_the_work_but_is_reported(tmp_path):
    program = (
        "from mgpu.cli.streams import output_may_close\n"
        "with output_may_close():\n"
        "    print('a result')\n"
        "    open('done', 'w').close()\n"
    )
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [sys.executable, "-c", program], stdout=full, stderr=subprocess.PIPE, text=True, cwd=tmp_path
        )
    assert (tmp_path / "done").exists()
    assert result.returncode == 1 and "its output was lost: No space left" in result.stderr
