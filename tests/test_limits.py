"""Control groups, cores and NUMA nodes, against stand-ins for the kernel's files."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mgpu import limits
from mgpu.cluster import devices, topology
from mgpu.cluster.topology import Topology
from mgpu.units import GIB, MIB

UNLIMITED = 9223372036854771712


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """Takes the process's groups, each mount's top, folder and type, and the groups' files."""
    root = tmp_path / "control groups"
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    machine = psutil.virtual_memory()._replace(total=512 * GIB, available=400 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))

    def describe(groups, mounts, files):
        escaped = str(root).replace(" ", r"\040")
        table = [f"3 2 0:3 {top} {escaped}/{folder} rw shared:4 - {kind}" for top, folder, kind in mounts]
        write(
            tmp_path, {"cgroup": groups, "mountinfo": "\n".join(["1 0 8:1 / / rw - ext4 /dev/a rw", *table])}
        )
        write(root, files)
        return limits.total_memory(), limits.available_memory(), limits.core_count()

    return describe


def test_version_2_as_under_slurm_where_the_job_has_the_limit_and_not_the_task(kernel):
    files = {
        "v2/job/memory.max": 8 * GIB,
        "v2/job/memory.high": "max",
        "v2/job/memory.current": 7 * GIB,
        "v2/job/memory.stat": f"file {5 * GIB}\nshmem {GIB}\nactive_file {GIB}\ninactive_file {3 * GIB}",
        "v2/job/cpu.max": "250000 100000",
        "v2/job/step/task/memory.max": "max",
        "v2/job/step/task/memory.current": GIB,
        "v2/job/step/task/cpu.max": "max 100000",
        "v2/other/memory.max": GIB,
    }
    mounts = [("/", "v2", "cgroup2 cgroup2 rw")]
    assert kernel("0::/job/step/task", mounts, files) == (8 * GIB, 5 * GIB, 3)
    throttled = {"v2/job/step/task/memory.high": 3 * GIB}
    assert kernel("0::/job/step/task", mounts, throttled) == (3 * GIB, 2 * GIB, 3)


def test_version_1_as_in_a_container_whose_mount_hides_the_limit_of_its_parent(kernel):
    files = {
        "memory/memory.limit_in_bytes": UNLIMITED,
        "memory/memory.usage_in_bytes": 3 * GIB,
        "memory/memory.stat": f"hierarchical_memory_limit {6 * GIB}\ntotal_inactive_file {GIB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 50000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    mounts = [("/pod/box", name, f"cgroup cgroup rw,{name}") for name in ("memory", "cpu,cpuacct", "cpuset")]
    groups = "5:cpuset:/pod/box\n4:memory:/pod/box\n3:cpu,cpuacct:/pod/box\n0::/"
    assert kernel(groups, mounts, files) == (6 * GIB, 4 * GIB, 1)
    lifted = {"memory/memory.stat": "", "cpu,cpuacct/cpu.cfs_quota_us": -1}
    assert kernel(groups, mounts, lifted) == (512 * GIB, 400 * GIB, 64)


def test_without_control_groups_the_machine_is_the_limit(kernel):
    assert kernel("0::/", [], {}) == (512 * GIB, 400 * GIB, 64)


def test_a_launch_shares_out_only_what_its_control_groups_allow():
    """In a mount namespace of its own, plain files cover the top group of each hierarchy."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    folders = re.findall(r"(?m)^\S+ (\S+) cgroup2? ", Path("/proc/mounts").read_text())
    if not folders or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs control groups, and user and mount namespaces")
    cover = "for f; do mount -t tmpfs x $f; cd $f; echo $((2<<30)) >memory.max; echo 9 10 >cpu.max; done"
    program = (
        "import json; from mgpu.cluster import pool\n"
        "found, hardware, words = pool.assemble([], False, False, 1, None)\n"
        "print(json.dumps([found[0].memory, len(hardware.cores), words]))"
    )
    command = [*unshare, "sh", "-ec", f'{cover}; exec "$0" -c "$PROGRAM"', sys.executable, *folders]
    printed = subprocess.check_output(command, env=os.environ | {"PROGRAM": program})
    assert json.loads(printed) == [1280 * MIB, 1, "1 CPU rank on 1 core"]


def test_under_a_quota_ranks_run_fewer_threads_but_are_not_crowded_onto_the_first_cores():
    found = devices.cpu_devices(2, GIB, devices.Processor(list(range(64)), 6, Topology()))
    assert [(len(device.cores), device.threads) for device in found] == [(32, 3), (32, 3)]


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """16 cores on each, numbered as Linux does: core n has the threads n and n + 32."""
    files = {
        f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 32},{cpu % 32 + 32}"
        for cpu in range(64)
    }
    files["devices/system/node/node0/cpulist"] = "0-15,32-47"
    files["devices/system/node/node1/cpulist"] = "16-31,48-63"
    files["devices/system/node/node2/cpulist"] = ""
    files |= {f"bus/pci/devices/0000:{i}b:00.0/numa_node": node for i, node in enumerate([1, 0, 1, 0, -1])}
    write(tmp_path, files)
    monkeypatch.setattr(topology, "_SYS", tmp_path)
    return topology.read()


def whole(first, last):
    return [*range(first, last + 1), *range(first + 32, last + 33)]


def test_each_gpu_gets_whole_cores_of_its_own_numa_node(two_sockets, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\nfor i in 0 1 2 3 4; do case $1 in\n"
        '*bus_id) echo "GPU-$i, 00000000:${i}B:00.0";; *index*) echo "$i, GPU-$i, A100, 40000, 8.0";;\n'
        "esac; done"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert [gpu.node for gpu in devices.visible_gpus()] == [1, 0, 1, 0, None]
    found = [device.cores for device in devices.gpu_devices(devices.take_gpus(4), None)]
    assert found == [whole(16, 23), whole(0, 7), whole(24, 31), whole(8, 15)]


@pytest.mark.parametrize(
    ("allowed", "nodes", "expected"),
    [
        (whole(0, 31), [None, None], [whole(0, 15), whole(16, 31)]),
        (whole(0, 31), [1, 1], [whole(16, 23), whole(24, 31)]),
        (whole(0, 7), [1, 1], [whole(0, 3), whole(4, 7)]),  # Slurm gave cores of the other socket only.
        (whole(9, 16), [0, 1], [whole(9, 12), whole(13, 16)]),
        (whole(0, 1), [0] * 5, [[0], [1], [32], [33], [0]]),
    ],
)
def test_ranks_share_a_core_or_leave_their_node_only_if_they_must(two_sockets, allowed, nodes, expected):
    assert topology.shares(two_sockets, allowed, nodes) == expected
