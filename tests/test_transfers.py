"""The NCCL transport on null GPUs: its order against TensorFlow's work, its waits and its failures."""

import json
import subprocess
import sys
from collections import defaultdict

import pytest

import null_gpu
from helpers import TESTS, TINY_LM, mgpu, sets
from mgpu.cluster import mpi
from mgpu.run.checkpoints import Checkpoints
from null_gpu.ordering import Trace


@pytest.fixture(scope="module")
def exchanges(tmp_path_factory):
    """The findings and the trace of each rank of exchanges.py."""
    folder = tmp_path_factory.mktemp("exchanges")
    machine = null_gpu.Machine(folder / "gpus", gpus=2, trace=True)
    command = mpi.mpirun(2, sys.executable, "-m", "mpi4py", str(TESTS / "exchanges.py"), str(folder))
    environment = mpi.environment() | machine.variables()
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr[-4000:]
    findings = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
    return findings, [lines[: lines.index("mark end")] for lines in machine.traces()]


@pytest.fixture
def findings(exchanges):
    return exchanges[0]


@pytest.fixture
def traces(exchanges):
    return exchanges[1]


def section(lines, name):
    """The indices of its lines."""
    first = lines.index(f"mark section {name}")
    return range(first, lines.index("mark section none", first))


def races(lines, name):
    inside = section(lines, name)
    return [race for race in Trace(lines[: inside.stop]).races() if race.transfer.line - 1 in inside]


def orderings(lines):
    """The indices of the lines with which the transport orders itself, by their kind."""
    own = {line.split()[1] for line in lines if line.startswith("transfer")}
    found = defaultdict(list)
    for index, line in enumerate(lines):
        action, stream, *_ = line.split()
        if action in ("record", "wait") and (stream == "all" or stream in own):
            found[action, "context" if stream == "all" else "stream"].append(index)
    return found


def blanked(lines, indices):
    indices = set(indices)
    return ["" if index in indices else line for index, line in enumerate(lines)]


@pytest.mark.parametrize("name", ["first", "sound", "old", "odd"])
def test_every_kind_of_transfer_is_ordered(traces, name):
    for lines in traces:
        assert any(lines[index].startswith("transfer") for index in section(lines, name))
        assert races(lines, name) == []


def test_dropping_any_single_ordering_is_a_race(traces):
    for lines in traces:
        inside = [i for indices in orderings(lines).values() for i in indices if i in section(lines, "sound")]
        assert len(inside) == 4 * 6
        assert [lines[i] for i in inside if not races(blanked(lines, [i]), "sound")] == []


@pytest.mark.parametrize(
    ("mutation", "kind"),
    [
        ("cuCtxRecordEvent", "early"),
        ("cuStreamWaitEvent", "early"),
        ("cuCtxSynchronize", "early"),
        ("receive_ready_before_its_allocation", "early"),
        ("cuEventRecord", "late"),
        ("cuCtxWaitEvent", "late"),
        ("cuEventSynchronize", "late"),
        ("sent_tensors_not_kept", None),
        ("use_before_finish", None),
    ],
)
def test_a_transport_that_lacks_an_ordering_races_on_its_memory(traces, mutation, kind):
    """The last two may be early or late, depending on when the other rank arrives."""
    for lines in traces:
        assert [race for race in races(lines, mutation) if race.by_address and kind in (race.kind, None)]


def test_the_host_waits_only_on_an_old_driver_and_never_with_the_gil(findings):
    for found in findings:
        sound, old = found["counts"]["sound"], found["counts"]["old"]
        assert sound["transfers"] == old["transfers"] == 6
        assert sound["waits"] == sound["to_host"] == sound["to_device"] == 0
        assert old["waits"] == 12 and old["waits_holding_gil"] == 0


def test_a_transfer_starts_by_itself_once_the_last_rank_has_queued_it(findings):
    assert [found["started_alone"] for found in findings] == [0, 0]


def test_no_gpu_waits_for_a_rank_that_has_given_up(findings):
    for case, started in (("never_joined", 0), ("joined", 1)):
        assert [found[case] for found in findings] == [
            {"heard": heard, "started": started, "held": 0} for heard in (True, None)
        ]


def test_a_transfer_that_never_ends_shows_as_stalled(findings):
    assert [found["stalled"] for found in findings] == [[False, False, False, True, False]] * 2


def test_nccl_running_out_of_memory_is_told_from_other_failures(findings):
    for found in findings:
        assert found["errors"] == ["TransportOutOfMemory", "TransportOutOfMemory", "RuntimeError"]


def test_horovod_moves_a_large_buffer_on_a_gpu_in_one_call(findings):
    if findings[0]["horovod"] is None:
        pytest.skip("Horovod is not installed")
    assert [found["horovod"] for found in findings] == [[1, 1]] * 2


@pytest.mark.parametrize(
    ("gpus", "layout"),
    [
        (2, "data=2 vocab=1 microbatches=2"),
        (2, "stages=2 microbatches=3"),
        (2, "data=2 vocab=2 shard=weights microbatches=2"),
        (8, "data=4 stages=2 vocab=2 microbatches=2"),
    ],
)
def test_a_launch_orders_every_transfer(gpus, layout, tmp_path, request):
    if gpus > 2 and not request.config.getoption("--matrix"):
        pytest.skip("runs with --matrix")
    machine = null_gpu.Machine(tmp_path / "gpus", gpus, trace=True)
    pins = [f"parallel.{pin}" for pin in layout.split()]
    options = sets(*TINY_LM, *pins, "train.checkpoint_every=2")
    mgpu("launch", "lstm_lm", *options, "--steps", 4, "--out", tmp_path / "run", env=machine.environment())

    assert [counts["waits_holding_gil"] for counts in machine.ranks().values()] == [0] * gpus
    for lines in machine.traces():
        trace = Trace(lines)
        assert len(trace.transfers) > 8 and trace.races() == []
        # So the check by address sees TensorFlow at work on the memory of each transfer.
        assert all(any(map(trace.touching, memory)) for _, memory in trace.transfers)
        assert len(orderings(lines)) == 4
        for kind, indices in orderings(lines).items():
            assert any(race.by_address for race in Trace(blanked(lines, indices)).races()), kind


def test_when_one_gpu_runs_out_of_memory_the_other_is_free_to_save_the_last_step(tmp_path):
    machine, run = null_gpu.Machine(tmp_path / "gpus", gpus=2, supplies=["starved"]), tmp_path / "run"
    options = sets(*TINY_LM, "parallel.data=2", "parallel.vocab=1")
    said = mgpu("launch", "lstm_lm", *options, "--steps", 3, "--out", run, env=machine.environment()).stderr
    assert "Rank 1 ran out of memory" in said
    assert Checkpoints(run / "checkpoints").steps() == [2, 3]
    # Rank 0 queued its sums of step 3, but its GPU was not given them.
    first, second = (counts["transfers"] for counts in machine.ranks().values())
    assert first == second
