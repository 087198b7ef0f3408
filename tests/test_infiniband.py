"""Which InfiniBand ports NCCL can use, against stand-ins for /sys and for the verbs library."""

import subprocess
from dataclasses import replace

import pytest

from mgpu.cluster import hosts, infiniband, pool, probe
from mgpu.cluster.devices import Gpu
from mgpu.cluster.network import Interface
from mgpu.doctor import checkup

VERBS = """
#include <stdlib.h>
#include <string.h>
static const char *names[] = {"mlx5_0", "mlx5_1", "mlx5_10", "efa_0", 0};
const char **ibv_get_device_list(int *count) { *count = 4; return names; }
const char *ibv_get_device_name(const char *device) { return device; }
void *ibv_open_device(const char *device) { return getenv("NO_ACCESS") ? 0 : strdup(device); }
int ibv_close_device(void *context) { free(context); return 0; }
void ibv_free_device_list(void *list) {}
"""
PORTS = {
    "mlx5_0": ("4: ACTIVE", "400 Gb/sec (4X NDR)", "InfiniBand"),
    "mlx5_1": ("4: ACTIVE", "200 Gb/sec (4X HDR)", "Ethernet"),
    "mlx5_10": ("4: ACTIVE", "100 Gb/sec (4X EDR)", "InfiniBand"),
    "mlx5_2": ("1: DOWN", "10 Gb/sec (4X SDR)", "InfiniBand"),
    "efa_0": ("4: ACTIVE", "50 Gb/sec (4X EDR)", "Unspecified"),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("verbs") / "libibverbs.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=VERBS, text=True, check=True)
    return path


@pytest.fixture(autouse=True)
def adapters(library, tmp_path, monkeypatch):
    for adapter, values in PORTS.items():
        (port := tmp_path / adapter / "ports" / "1").mkdir(parents=True)
        for name, value in zip(("state", "rate", "link_layer"), values, strict=True):
            (port / name).write_text(f"{value}\n")
    monkeypatch.setattr(infiniband, "_ADAPTERS", tmp_path)
    monkeypatch.setattr(infiniband, "_VERBS", str(library))
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))


@pytest.mark.parametrize(
    ("setting", "gigabits"),
    [
        ("NCCL_IB_DISABLE=0", 700),
        ("NCCL_IB_DISABLE=1", 0),
        ("NCCL_NET=Socket", 0),
        ("NO_ACCESS=1", 0),
        ("NCCL_IB_HCA=mlx5_1", 300),
        ("NCCL_IB_HCA==mlx5_1:1,mlx5_0:2", 200),
        ("NCCL_IB_HCA=^=mlx5_1", 500),
        ("NCCL_IB_HCA=mlx5_2", 0),
    ],
)
def test_only_ports_that_nccl_would_take_count(monkeypatch, setting, gigabits):
    monkeypatch.setenv(*setting.split("=", 1))
    fabric = infiniband.fabric()
    assert (fabric.megabits, fabric.nccl_megabits) == (750_000, 1000 * gigabits)
    assert bool(fabric.obstacle) == (gigabits == 0)


def test_nccls_own_file_of_settings_counts(tmp_path):
    (tmp_path / "nccl.conf").write_text("# NCCL_IB_DISABLE=1\nNCCL_IB_HCA=mlx5_0\n")
    assert infiniband.fabric().nccl_megabits == 400_000


def test_without_the_verbs_library_the_planner_prices_sockets_and_mgpu_says_why(monkeypatch):
    def answers(routes, *_):
        return {
            name: replace(
                probe.facts(False),
                name=name,
                gpus=[Gpu("0", f"GPU-{name}", "A100", 40 << 30, 8)],
                interfaces=[Interface("eth0", f"10.1.0.{ord(name)}", "10.1.0.0/24", 8000)],
            )
            for name in routes
        }

    monkeypatch.setattr(probe, "answers", answers)
    _, hardware, words = pool.assemble(hosts.from_option("a,b"), False, None, None, None)
    assert hardware.network_gbps == 700 / 8 and "InfiniBand" not in words
    monkeypatch.setattr(infiniband, "_VERBS", "libmissing.so.1")
    _, hardware, words = pool.assemble(hosts.from_option("a,b"), False, None, None, None)
    assert hardware.network_gbps == 1
    assert "NCCL cannot use InfiniBand on a: libmissing.so.1 is not installed" in words
    assert "libibverbs1" in checkup._infiniband().fix
