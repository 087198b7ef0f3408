"""Host files, shares of ranks, interfaces, rank orders and job scripts. No host is contacted."""

import itertools
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from helpers import mgpu
from mgpu.cluster import batch, hosts, network, pool, probe, slurm
from mgpu.cluster.devices import Gpu
from mgpu.cluster.network import Interface
from mgpu.engine.layout import Layout
from mgpu.errors import InputError
from mgpu.plan import links


def read(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text if isinstance(text, bytes) else text.encode())
    return hosts.from_file(tmp_path / "hosts")


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb slots=1\n",
        "a:2\nb:1",
        "\ufeff# the lab\r\n\r\n  A\tSlots = 2  max-slots=8 # fast\r\nb max_slots=1\r\n",
        "a\na\nb\n",
        "a\rb\ra\r",
        "a 2\nb cpu=1\n",
        "a:1, b : 1;a:1,\n",
    ],
)
def test_host_files_in_every_tools_format(tmp_path, text):
    assert [(entry.name, entry.slots) for entry in read(tmp_path, text)] == [("a", 2), ("b", 1)]


def test_users_ports_and_this_host(tmp_path):
    found = read(tmp_path, "me@10.9.9.9 port=22\nlocalhost\nb.lab")
    assert [entry.route for entry in found] == ["ssh://me@10.9.9.9:22", "", "ssh://b.lab"]
    assert {entry.slots for entry in found} == {None}
    assert hosts.from_option(f"127.0.0.1:1,{socket.gethostname()}:2")[0].slots == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n-oProxyCommand=x", "line 2: '-oProxyCommand=x' is not a host"),
        ("a$(x):2", "line 1: .* is not a host"),
        ("a b", "line 1: 'b' does not belong"),
        ("a:2 slots=3", "does not belong"),
        ("a slot=2", "does not belong"),
        ("a:0", "from 1 to 4096"),
        ("a:" + "9" * 5000, "from 1 to 4096"),
        ("# none\n", "names no host"),
        ("a".encode("utf-16"), "not UTF-8"),
        ("a\n" * (1 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_host_files(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def card(name, address, megabits=1000):
    return Interface(name, address, f"{address.rpartition('.')[0]}.0/24", megabits)


def test_the_fastest_shared_network_is_chosen_and_never_a_private_bridge(monkeypatch):
    bridges = [card("docker0", "172.17.0.1", 99999), card("mine", "10.5.0.1", 99999)]
    a = [*bridges, card("virbr0", "10.6.0.1", 99999), card("eth0", "10.1.0.1"), card("ib0", "10.2.0.1", 9000)]
    b = [*bridges, card("virbr0", "10.6.0.2", 99999), card("ib1", "10.2.0.2", 9000), card("en", "10.1.0.2")]

    def names(**given):
        return [interface.name for interface in network.choose(given).values()]

    assert names(a=a, b=b) == ["ib0", "ib1"]
    assert names(a=a, b=[*bridges, card("far", "10.3.0.2")]) == ["ib0", "far"]
    with pytest.raises(InputError, match=r"b has no IPv4 interface.*docker0"):
        names(a=a, b=bridges)
    monkeypatch.setenv("MGPU_NETWORK", "10.1.0.0/24")
    assert names(a=a, b=b) == ["eth0", "en"]


@pytest.fixture
def assemble(monkeypatch):
    """Hosts a and b have 4 GPUs each, and c has none."""

    def answers(routes, _, gpus):
        here = probe.facts(False)
        return {
            name: replace(
                here,
                name=name,
                gpus=[
                    Gpu(str(i), f"GPU-{name}{i}", "A100", 9 << 30, 8) for i in range(4 * gpus * (name < "c"))
                ],
                interfaces=[card("eth0", f"10.1.0.{ord(name)}", 80_000)],
            )
            for name in routes
        }

    monkeypatch.setattr(probe, "answers", answers)
    return lambda text, gpus=None, total=None: pool.assemble(
        hosts.from_option(text), False, gpus, total, None
    )


@pytest.mark.parametrize(
    ("text", "gpus", "total", "expected"),
    [
        ("a,b", None, None, "a0 a1 a2 a3 b0 b1 b2 b3"),
        ("a:1,b:2", None, None, "a0 b0 b1"),
        ("a:2,b:2", None, 3, "a0 a1 b0"),
        ("a:32,b:32", True, 5, "a0 a1 a2 a3 b0"),
        ("a,b", True, 4, "a0 a1 b0 b1"),
        ("a,c", False, 3, "a a c"),
    ],
)
def test_ranks_are_shared_among_hosts(assemble, text, gpus, total, expected):
    devices, hardware, _ = assemble(text, gpus, total)
    assert " ".join(device.host + (device.gpu or "") for device in devices) == expected
    assert (sum(hardware.hosts), hardware.network_gbps) == (len(devices), 10)


@pytest.mark.parametrize(
    ("text", "gpus", "total", "message"),
    [
        ("a:8,b:4", None, None, "a has 4 GPUs for its 8 slots"),
        ("a,c", None, None, "c has 0 GPUs"),
        ("a,c", True, 5, r"more than the 4 GPUs found \(a:4, c:0\)"),
        ("a:1,b:1", False, 3, "more than the 2 slots"),
    ],
)
def test_too_few_devices_are_refused(assemble, text, gpus, total, message):
    with pytest.raises(InputError, match=message):
        assemble(text, gpus, total)


def test_a_gpu_that_fell_off_the_bus_is_left_out(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text(
        '#!/bin/sh\n[ "$1" = -L ] || for i in 0 1 2; do echo "$i, GPU-$i, T4, 9000, 7.5"; done'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("NCCL_SHM_DISABLE", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    devices, hardware, _ = pool.assemble([], False, None, None, None)
    program.write_text('#!/bin/sh\nfor i in 0 2; do echo "GPU $i: T4 (UUID: GPU-$i)"; done; exit 15')
    kept, hardware, lost = pool.survivors(devices, hardware)
    assert ([device.gpu for device in kept], hardware.count) == (["GPU-0", "GPU-2"], 2)
    assert lost == [f"GPU 1 of {devices[0].host}"]


@pytest.mark.parametrize(("data", "stages", "vocab"), [(4, 2, 1), (4, 3, 2), (6, 2, 3), (2, 4, 2)])
@pytest.mark.parametrize("by_pipeline", [False, True])
def test_either_order_of_ranks_is_consistent(data, stages, vocab, by_pipeline):
    layout = Layout(data, stages, vocab, by_pipeline=by_pipeline)
    rank_at = {layout.place(rank): rank for rank in range(layout.ranks)}
    assert sorted(rank_at) == list(itertools.product(range(stages), range(data)))
    assert layout.pairs() == {(rank_at[s - 1, c], rank) for (s, c), rank in rank_at.items() if s}
    for (stage, copy), rank in rank_at.items():
        first = copy - copy % vocab
        assert layout.vocab_group(rank) == tuple(rank_at[stage, first + shard] for shard in range(vocab))
        shard = range(copy % vocab, data, vocab)
        assert layout.holders((stage,), rank % vocab) == tuple(rank_at[stage, other] for other in shard)


def test_only_what_leaves_a_host_is_priced():
    class Gpus:
        hosts, network_gbps, cores = (4, 4), 1, None

    def crossing(layout):
        found = (
            links.between_shards(Gpus, layout),
            links.between_stages(Gpus, layout, 1),
            links.between_holders(Gpus, layout, (0,), False),
        )
        return [link.byte > 0 for link in found]

    assert crossing(Layout(4, 2, 2)) == [False, True, False]
    assert crossing(Layout(4, 2, 2, by_pipeline=True)) == [False, False, True]
    assert crossing(Layout(8, 1, 8)) == [True, False, True]


def test_an_allocation_is_read_from_slurms_variables(monkeypatch):
    monkeypatch.setattr(slurm, "ask", lambda *_: "n1\nn2\nn3\n")
    for name, value in {"JOB_NODELIST": "n[1-3]", "NTASKS": "5", "TASKS_PER_NODE": "2(x2),1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    assert [(node.route, node.tasks) for node in slurm.nodes()] == [
        ("", 2),
        ("srun://n2", 2),
        ("srun://n3", 1),
    ]
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert slurm.nodes() == []


def test_a_job_script_passes_any_text_as_it_is(tmp_path):
    words = [
        "a b",
        "'",
        '"',
        "$(touch pwned)",
        "x\n#SBATCH -N9\r\n#PBS -N y",
        "\\n\t",
        "%j",
        "é\u2028\udcff",
        "",
    ]
    printer = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    text = batch.script([("--nodes", "1")], tmp_path, [], [printer, words])
    assert json.loads(subprocess.check_output(["bash", "-c", text])) == words
    assert [line for line in text.splitlines() if line.startswith(("#S", "#P"))] == ["#SBATCH --nodes=1"]


def test_submit_asks_for_gpus_by_node_and_takes_a_script(tmp_path):
    text = mgpu(
        "submit", "--dry-run", "--nodes", 2, "--gpus", 8, "--time", "1:00:00", "demo", cwd=tmp_path
    ).stdout
    assert {"#SBATCH --gpus-per-node=4", "#SBATCH --signal=B:USR1@300"} <= set(text.splitlines())
    (tmp_path / "train.py").touch()
    text = mgpu("submit", "--dry-run", "python", "train.py", "--time", "a b", cwd=tmp_path).stdout
    assert text.endswith("-- python train.py --time 'a b'\n") and "--requeue" in text
    (tmp_path / "train.py").write_text("import horovod")
    assert "requeue" not in mgpu("submit", "--dry-run", "train.py", cwd=tmp_path).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--partition", "a\n#SBATCH -N9"], "cannot carry"),
        (["--sbatch", "--job-name=a\nrm x"], "cannot carry"),
        (["--sbatch", "mem=4G"], "one option of sbatch"),
        (["--nodes", 2, "--gpus", 3], "multiple of 2"),
        (["--set", "train.batch_sze=2"], "Did you mean"),
    ],
)
def test_submit_refuses_before_the_queue(tmp_path, words, message):
    assert message in mgpu("submit", "--dry-run", *words, "demo", status=2, cwd=tmp_path).stderr


def resources(script):
    return sorted(
        line.split()[1]
        for line in script.splitlines()
        if line.startswith(("#SBATCH --mem", "#SBATCH --cpus"))
    )


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--nodes 2 --gpus 8", "--cpus-per-task=4 --mem=65536M"),
        ("--cpus 4 --memory 11GiB", "--mem=50176M"),
        ("--sbatch=--gres=gpu:4", "--cpus-per-gpu=4 --mem-per-gpu=16384M"),
        ("--gpus 2 --sbatch=--mem-per-cpu=8G --sbatch=--cpus-per-gpu=9", "--cpus-per-gpu=9 --mem-per-cpu=8G"),
    ],
)
def test_submit_asks_for_cores_and_memory_unless_the_user_has(tmp_path, words, expected):
    assert (
        resources(mgpu("submit", "--dry-run", *words.split(), "demo", cwd=tmp_path).stdout)
        == expected.split()
    )


def test_submit_gives_up_only_what_slurm_refuses_and_never_queues_twice(tmp_path, monkeypatch):
    sbatch = tmp_path / "sbatch"
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    refusal = "sbatch: error: Memory specification can not be satisfied"
    sbatch.write_text(f'#!/bin/sh\nif grep -q -e --mem=; then echo "{refusal}" >&2; exit 1; fi\necho 42')
    sbatch.chmod(0o755)
    result = mgpu("submit", "--gpus", 2, "demo", cwd=tmp_path)
    assert result.stdout == "42\n" and "Slurm refused --mem=32768M, so" in result.stderr
    assert resources((tmp_path / "runs" / "demo-1.sbatch").read_text()) == ["--cpus-per-task=4"]

    sbatch.write_text('#!/bin/sh\necho call >> calls; echo "Socket timed out on send/recv" >&2; exit 1')
    assert "timed out" in mgpu("submit", "--gpus", 2, "demo", status=2, cwd=tmp_path).stderr
    assert (tmp_path / "calls").read_text() == "call\n"
