"""`mgpu doctor`, and launching with as little shared memory as a container has."""

import ast
import math
import os
import subprocess

import psutil
import pytest
from packaging.requirements import Requirement

from helpers import COMMAND, TESTS, mgpu
from mgpu.cli.launch import choose_transport
from mgpu.cluster import local_mpirun
from mgpu.cluster.devices import Gpu
from mgpu.compat import versions
from mgpu.doctor import checkup
from mgpu.doctor.proof import compare
from mgpu.errors import InputError


def program(folder, name, text):
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Puts a stand-in for nvidia-smi on the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def install(driver, **gpus):
        rows = [
            f"{i}, GPU-{i}{i}{i}{i}, {name}, 16000, {level}" for i, (name, level) in enumerate(gpus.items())
        ]
        table = "\n".join(rows)
        program(tmp_path, "nvidia-smi", f'case $1 in *driver*) {driver};; *index*) echo "{table}";; esac')

    return install


def with_shared_memory(size, *command):
    """Runs as root, with a /dev/shm of its own."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs user and mount namespaces")
    mount = ["sh", "-c", f'mount -t tmpfs -o size={size} shm /dev/shm && exec "$@"', "sh"]
    return subprocess.run([*unshare, *mount, *map(str, command)], capture_output=True, text=True, timeout=900)


def test_each_gpu_is_judged_by_the_kernels_that_tensorflow_has(machine):
    machine("echo 570.86.15", K80=3.7, M60=5.2, T4=7.5, H100=9.0, B200=10.0)
    found = {finding.topic: finding for finding in checkup.findings()}
    assert found["Driver"] == ("Driver", "570.86.15", "")
    verdicts = [found[f"GPU {i}"].state.split(", ")[-1] for i in range(5)]
    assert verdicts == [
        *["which this TensorFlow cannot use"] * 2,
        *["supported"] * 2,
        "newer than this TensorFlow's kernels",
    ]
    assert [bool(found[f"GPU {i}"].fix) for i in range(5)] == [True, True, False, False, True]
    assert "2 ranks connect" in found["MPI"].state


@pytest.mark.parametrize(
    ("driver", "words"),
    [
        ("echo 470.57.02", "too old for CUDA 12"),
        (
            "echo Driver/library version mismatch; exit 18",
            "nvidia-smi fails: Driver/library version mismatch",
        ),
    ],
)
def test_a_bad_driver_is_named_with_its_fix(machine, driver, words):
    machine(driver)
    finding = next(finding for finding in checkup.findings() if finding.topic == "Driver")
    assert words in finding.state
    assert finding.fix


def test_a_slurm_without_pmix_is_named_and_missing_gpus_fail(tmp_path, monkeypatch):
    program(tmp_path, "srun", r"printf 'MPI plugin types are...\n\tnone\n\tpmi2\n'")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    result = mgpu("doctor", "--gpus", 2, status=2)
    assert "MPI plugins none, pmi2\n" in result.stdout
    assert "pmix" in result.stdout
    assert "--cpus 2" in result.stderr


def test_losses_that_are_missing_or_not_numbers_never_pass():
    assert compare([2.0, 1.1], [2.0, 1.0]) == pytest.approx(0.1)
    assert compare([2.0, math.nan], [2.0, 1.0]) == compare([2.0], [2.0, 1.0]) == math.inf


def test_ranks_that_hang_are_ended():
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(subprocess.TimeoutExpired):
        local_mpirun.run(2, False, ["-c", "import time; time.sleep(600)"], seconds=1)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_two_ranks_are_proved_as_root_with_little_shared_memory():
    """Left alone, MPI cannot start in 8 MiB."""
    result = with_shared_memory("8m", *COMMAND, "doctor", "--cpus", 2)
    assert result.returncode == 0, result.stderr
    assert "8.0 MiB free in /dev/shm" in result.stdout
    assert result.stdout.count("GB/s  right") == 5
    assert "data=2,stages=1,vocab=2: loss" in result.stdout


def test_gpus_with_64_mib_of_shared_memory_are_refused_with_the_flag(machine, tmp_path):
    machine("echo 570.86.15", A=8.0, B=8.0)
    launch = ["launch", "demo", "--gpus", 2, "--out", tmp_path / "run"]
    result = with_shared_memory("64m", *COMMAND, *launch)
    assert result.returncode == 2
    assert "--shm-size=1g" in result.stderr


@pytest.mark.parametrize(
    ("cudnn", "capability", "fine"), [("9.10.2", 7.0, True), ("9.11.0", 7.0, False), ("9.29.0", 7.5, True)]
)
def test_a_cudnn_that_has_dropped_the_gpu_is_named(monkeypatch, cudnn, capability, fine):
    monkeypatch.setattr(checkup, "installed_version", lambda package: cudnn if "cudnn" in package else "12.9")
    assert (not checkup._cuda([Gpu("0", "GPU-0", "Some", 16 << 30, capability)]).fix) == fine


def test_the_cuda_extra_and_image_bring_what_a_v100_and_infiniband_need():
    words = (
        node.value
        for node in ast.walk(ast.parse((TESTS.parent / "setup.py").read_text()))
        if isinstance(node, ast.Constant)
    )
    (cudnn,) = (Requirement(word).specifier for word in words if str(word).startswith("nvidia-cudnn"))
    assert "9.10.2.21" in cudnn and "9.11.0.98" not in cudnn
    stages = (TESTS.parent / "docker" / "Dockerfile").read_text().split("\nFROM ")
    (image,) = (stage for stage in stages if stage.startswith("runtime AS cuda"))
    assert {"libibverbs1", "ibverbs-providers"} <= set(image.split())


@pytest.mark.parametrize(("library", "works"), [("2.21.5", False), ("2.23.4", True), (None, True)])
def test_an_nccl_that_the_bindings_cannot_use_is_refused_by_name(monkeypatch, library, works):
    monkeypatch.setattr(versions, "installed_version", {"nvidia-nccl-cu12": library, "nccl4py": "0.7.0"}.get)
    if works:
        assert choose_transport("auto", gpus=True, ranks=2) == "nccl"
    else:
        with pytest.raises(InputError, match=r"nccl4py 0\.7\.0 cannot work with NCCL 2\.21\.5"):
            choose_transport("auto", gpus=True, ranks=2)
