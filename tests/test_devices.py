"""Finding GPUs, against a stand-in for nvidia-smi."""

import os

import pytest

from helpers import TESTS, TINY_LM, mgpu, sets
from mgpu.cluster.devices import gpu_devices, take_gpus
from mgpu.errors import InputError
from mgpu.units import MIB

FREE_MIB = [40000] * 5 + [9728, 40000, "[N/A]"]
SLICES = "  MIG 1g.5gb      Device  0: (UUID: MIG-aaaa-0)\n  MIG 1c.2g.10gb  Device  1: (UUID: MIG-bbbb-1)"


@pytest.fixture
def visible(tmp_path, monkeypatch):
    table = "\n".join(
        f"{i}, GPU-{i}{i}{i}{i}-ffff, NVIDIA A100-SXM4-40GB, {free}, 8.0" for i, free in enumerate(FREE_MIB)
    )
    listing = "\n".join(f"GPU {i}: NVIDIA A100-SXM4-40GB (UUID: GPU-{i}{i}{i}{i}-ffff)" for i in range(8))
    program = tmp_path / "nvidia-smi"
    program.write_text(
        f'#!/bin/sh\nif [ "$1" = -L ]; then echo "{listing}\n{SLICES}"; else echo "{table}"; fi\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return lambda value: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)


@pytest.mark.parametrize(
    "entries", ["4,5,6,7", "6,2", "GPU-3333-ffff,GPU-11", "MIG-bbbb-1", "03,5a,GPU-1111-FFFF"]
)
def test_exactly_the_visible_devices_are_used(visible, entries):
    visible(entries)
    count = entries.count(",") + 1
    assert [gpu.id for gpu in take_gpus(count)] == entries.split(",")
    with pytest.raises(InputError, match=f"more than the {count} GPUs found in CUDA_VISIBLE_DEVICES"):
        take_gpus(count + 1)


@pytest.mark.parametrize(
    ("entries", "message"),
    [("MIG-aaaa-0,MIG-bbbb-1", "MIG slices"), ("1,GPU-1111", "twice"), ("0,-1,1", "the 1 GPUs")],
)
def test_unusable_choices_are_refused(visible, entries, message):
    visible(entries)
    with pytest.raises(InputError, match=message):
        take_gpus(2)


def test_memory_that_other_programs_hold_is_counted(visible):
    assert len(take_gpus(8)) == 8
    visible("4,5")
    for_cuda, for_nccl = 2048, 768
    found = [device.memory for device in gpu_devices(take_gpus(2), cap=20 << 30)]
    assert found == [(9728 - for_cuda - for_nccl) * MIB] * 2


def test_each_rank_sees_only_its_own_gpu_when_tensorflow_is_imported(visible, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, pathlib, sys\n"
        "def note(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'tensorflow' and 'MGPU_JOB' in os.environ:\n"
        "        path = pathlib.Path(__file__).with_name('saw' + os.environ['OMPI_COMM_WORLD_RANK'])\n"
        "        path.write_text(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "        os.environ['CUDA_VISIBLE_DEVICES'] = ''\n"
        "sys.addaudithook(note)\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{TESTS / 'fakes'}", prepend=os.pathsep)
    visible("6,GPU-2222")
    result = mgpu("launch", "lstm_lm", *sets(*TINY_LM), "--out", tmp_path / "run", status=2)
    assert [(tmp_path / f"saw{rank}").read_text() for rank in (0, 1)] == ["6", "GPU-2222"]
    assert result.stderr.count("TensorFlow cannot use GPU") == 1
