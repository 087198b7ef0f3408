"""Launches on two real hosts made of namespaces, over ssh and under a real Slurm."""

import contextlib
import json
import os
import re
import sysconfig
import time
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

import cluster
from helpers import COMMAND, HANG, TESTS, TINY_LM, eventually, losses, records, sets
from mgpu.data.prepared import prepare
from mgpu.frontends.recipe.workload import RecipeWorkload
from mgpu.plan.hardware import instances, of_instance
from mgpu.plan.planner import Planner
from mgpu.recipe.load import find, load, parse_yaml
from scripting import SCRIPTS, differences, plain_results, results

EXAMPLES = TESTS.parent / "examples" / "cluster"
HOSTILE = "a b'c\"d $(touch pwned) `touch pwned`;%j\\ é\n#SBATCH --nodes=9\n#PBS -N x"
MODEL = [*TINY_LM, "model.name=paced:Paced", "model.num_layers=1", "parallel.xla=none", "train.samples=0"]
MODEL += [f"model.import_from={TESTS}"]
STEPS = 60


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    with cluster.network(folder) as pair, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
        yield pair


@pytest.fixture(scope="module")
def ssh(hosts, tmp_path_factory):
    cluster.start_ssh(hosts, tmp_path_factory.mktemp("ssh"))
    return hosts


@pytest.fixture(scope="module")
def slurm(hosts, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(cluster.start_slurm(hosts, tmp_path_factory.mktemp("slurm"))))
        yield hosts


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / HOSTILE
    words = np.random.default_rng(0).zipf(1.3, (1200, 10)) % 150
    path.write_text("".join(" ".join(f"w{i}" for i in line) + "\n" for line in words))
    return path


@pytest.fixture(scope="module")
def recipe(corpus):
    return ["lstm_lm", *sets(*MODEL, f"data.train={json.dumps(str(corpus))}"), "--memory", "64MiB"]


@pytest.fixture(scope="module")
def one_device(hosts, recipe, tmp_path_factory):
    run = tmp_path_factory.mktemp("one") / "run"
    hosts[0].run(*COMMAND, "launch", *recipe, "--steps", STEPS, "--out", run)
    assert len(losses(run)) == STEPS
    return losses(run)


@pytest.fixture
def job(recipe, tmp_path, monkeypatch):
    """A slow run, in a folder with a hostile name."""
    run, pace = tmp_path / HOSTILE, tmp_path / "pace"
    pace.touch()
    monkeypatch.setenv("PACE", str(pace))
    words = [*recipe, "--steps", str(STEPS), "--out", str(run)]
    yield SimpleNamespace(run=run, words=words, hurry=pace.unlink)
    assert not list(tmp_path.rglob("pwned"))


def further(run, alive):
    """Waits until the run has taken steps that it had not."""

    def stamps():
        return {record["seconds"] for record in records(run)}

    before = stamps()
    eventually(lambda: len(stamps() - before) > 2 or alive())


def running(process):
    assert process.poll() is None, process.communicate()[1]


@contextlib.contextmanager
def cable_cut(alpha):
    alpha.shell("ip link set eth0 down")
    try:
        yield
    finally:
        alpha.shell("ip link set eth0 up")


def test_two_hosts_give_one_devices_losses_through_two_cuts_of_their_link(
    ssh, job, one_device, tmp_path, monkeypatch
):
    alpha, beta = ssh
    monkeypatch.setenv("MGPU_HANG_SECONDS", "20")
    words = [*job.words, *sets("train.checkpoint_every=2"), "--layout", "data=2,vocab=2"]
    with alpha.start(*COMMAND, "launch", "-H", "alpha:1,beta:1", *words, cwd=tmp_path) as launch:
        further(job.run, lambda: running(launch))
        links = [line for line in beta.shell("ss -Htnp").splitlines() if '"python' in line]
        assert any("10.77.0.1:" in line for line in links) and not any("172.17." in line for line in links)
        with cable_cut(alpha):
            said = launch.communicate(timeout=HANG)[1]
            eventually(lambda: not beta.processes("mgpu|prted"))
    assert launch.returncode == 1 and "over eth0/ens5" in said
    assert "No answer from beta. Launch again" in said and "Traceback" not in said

    (tmp_path / "nodes").write_text("alpha\nbeta\n")
    monkeypatch.setenv("PBS_NODEFILE", str(tmp_path / "nodes"))
    monkeypatch.setenv("PBS_O_WORKDIR", str(tmp_path))
    monkeypatch.setenv("RECIPE", words[0])
    with alpha.start("bash", EXAMPLES / "train.pbs", *words[1:], "--min-devices", 1) as launch:
        further(job.run, lambda: running(launch))
        with cable_cut(alpha):
            job.hurry()
            said = launch.communicate(timeout=HANG)[1]
    assert launch.returncode == 0 and "with 1 of 2 devices" in said, said
    assert [len(records(job.run)[step]["peak_bytes"]) for step in (0, -1)] == [2, 1]
    np.testing.assert_allclose(losses(job.run), one_device, rtol=1e-5)


def test_hosts_that_disagree_are_refused_before_any_rank_starts(ssh, recipe, corpus, tmp_path, monkeypatch):
    alpha, beta = ssh
    runs, other = tmp_path / "runs", tmp_path / "other"
    runs.mkdir()
    other.mkdir()

    def refusal(names="alpha,beta"):
        command = [*COMMAND, "launch", "--hosts", names, *recipe, "--out", runs / "run"]
        return alpha.run(*command, status=2).stderr

    with beta.own(runs, other):
        assert re.search("On beta: .*checkpoints are out of sight.*all hosts share", refusal())
    (other / "text").write_text(corpus.read_text().replace("w1 ", "w2 ", 1))
    with beta.own(corpus, other / "text"):
        assert "On beta: this host and the launcher disagree on the data in data.train" in refusal()
    (other / "keras-2.0.dist-info").mkdir()
    (other / "keras-2.0.dist-info" / "METADATA").write_text("Name: keras\nVersion: 2.0\n")
    monkeypatch.setenv("PYTHONPATH", str(runs), prepend=os.pathsep)
    with beta.own(runs, other):
        assert "On beta: keras is 2.0, not 3." in refusal()
    assert "Cannot start mgpu on gamma" in refusal("alpha,gamma")
    assert "beta and 10.77.0.2 both call themselves beta" in refusal("beta,10.77.0.2")
    assert not list(runs.rglob("rank-*.log"))


def test_a_keras_script_trains_on_another_host_as_in_python(ssh, tmp_path):
    words = [SCRIPTS / "several.py", "--", "cnn", "two_layers"]
    found = results(ssh[0].run(*COMMAND, "launch", "-H", "beta:1,alpha:1", *words, cwd=tmp_path).stdout)
    for name, expected in plain_results(words[0], *words[2:]).items():
        assert not differences(found[name], expected)


def test_a_horovod_script_starts_as_under_horovodrun(ssh, tmp_path, monkeypatch):
    if not find_spec("horovod"):
        pytest.skip("Horovod is not built")
    (tmp_path / "train.py").write_text(
        "import json, os, socket, sys\n"
        "import horovod.tensorflow as hvd\n"
        "hvd.init()\n"
        "own = [socket.gethostname(), hvd.local_rank(), os.getcwd(), os.environ['NOTE'], *sys.argv[1:]]\n"
        "everyone = hvd.allgather_object(own)\n"
        "if hvd.rank() == 0:\n"
        "    print(json.dumps(everyone))\n"
    )
    monkeypatch.setenv("NOTE", HOSTILE)
    words = ["-np", 2, "-H", "beta:1,alpha:4", "python", "train.py", "--out", HOSTILE]
    found = json.loads(ssh[0].run(*COMMAND, "launch", *words, cwd=tmp_path).stdout)
    assert found == [[name, 0, str(tmp_path), HOSTILE, "--out", HOSTILE] for name in ("beta", "alpha")]


def test_pipelines_kept_inside_hosts_give_one_devices_losses(request, recipe, tmp_path):
    if not request.config.getoption("matrix"):
        pytest.skip("runs with --matrix")
    alpha, _ = request.getfixturevalue("ssh")
    program = (
        "import dataclasses, mgpu.cli.main, mgpu.plan.layouts as layouts\n"
        "layouts.orders = lambda _, layout: [dataclasses.replace(layout, by_pipeline=True)]\n"
        "mgpu.cli.main.main()"
    )
    words = ["-H", "alpha:2,beta:2", "--layout", "data=2,stages=2,vocab=1,microbatches=2", "--steps", 10]
    alpha.run(COMMAND[0], "-c", program, "launch", *recipe, *words, "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run" / "plan.json").read_text())["layout"]["by_pipeline"]
    np.testing.assert_allclose(
        losses(tmp_path / "run"), request.getfixturevalue("one_device")[:10], rtol=1e-5
    )


def state(alpha, number):
    return alpha.run("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", number).stdout.strip()


def waiting(alpha, number, folder):
    assert state(alpha, number) in ("PENDING", "RUNNING"), (folder / f"slurm-{number}.out").read_text()


def finished(alpha, number, folder):
    eventually(lambda: state(alpha, number) not in ("PENDING", "RUNNING", "COMPLETING"))
    said = (folder / f"slurm-{number}.out").read_text()
    assert state(alpha, number) == "COMPLETED", said
    return said


def test_the_example_job_is_signalled_requeues_and_ends_on_one_node(slurm, job, one_device, tmp_path):
    alpha, beta = slurm
    script = ["--parsable", "--ntasks-per-node=1", EXAMPLES / "train.sbatch"]
    number = alpha.run("sbatch", *script, *job.words, cwd=tmp_path).stdout.strip()
    further(job.run, lambda: waiting(alpha, number, tmp_path))
    assert beta.processes("mgpu.worker.main")
    alpha.run("scancel", "--batch", "--signal=USR1", number)
    eventually(lambda: state(alpha, number) == "PENDING")
    job.hurry()
    alpha.run("scontrol", "update", f"JobId={number}", "NumNodes=1-1", "NumTasks=1", "NumCPUs=4")
    time.sleep(2)  # Slurm refuses to start a job in the second in which it revoked its credential.
    alpha.run("scontrol", "update", f"JobId={number}", "StartTime=now")
    said = finished(alpha, number, tmp_path)
    (step,) = re.findall(r"Stopped by SIGUSR1 after step (\d+), with a checkpoint. Requeueing", said)
    assert f"resuming after step {step}" in said
    assert [len(records(job.run)[step]["peak_bytes"]) for step in (0, -1)] == [2, 1]
    np.testing.assert_allclose(losses(job.run), one_device, rtol=1e-5)


SLOW_SCRIPT = """
import json, os, time
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(5)
def paced(y_true, y_pred):
    tf.numpy_function(lambda: time.sleep(0.5 * os.path.exists("pace")), [], [])
    return keras.losses.mean_squared_error(y_true, y_pred)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8), keras.layers.Dropout(0.2)])
model.compile(keras.optimizers.Adam(0.01), paced)
history = model.fit(np.random.rand(40, 3), np.random.rand(40, 8), 8, epochs=100, verbose=0).history
print("RESULT", json.dumps({"figures": history | {"weights": model.get_weights()[0].tolist()}}))
"""


def test_a_submitted_script_is_signalled_requeues_and_ends_with_the_undisturbed_weights(slurm, tmp_path):
    (alpha, beta), run = slurm, tmp_path / "runs" / "train"
    (tmp_path / "train.py").write_text(SLOW_SCRIPT)
    (tmp_path / "pace").touch()
    options = ["--cpus", 2, "--nodes", 2, "--time", 30, "--memory", "64MiB"]
    number = alpha.run(*COMMAND, "submit", *options, "train.py", cwd=tmp_path).stdout.strip()
    eventually(lambda: [*run.glob("fits/fit-1.npz")] or waiting(alpha, number, tmp_path))
    assert beta.processes("mgpu.worker.main")
    alpha.run("scancel", "--batch", "--signal=USR1", number)
    eventually(lambda: state(alpha, number) not in ("RUNNING", "COMPLETING"))
    waiting(alpha, number, tmp_path)
    (tmp_path / "pace").unlink()
    time.sleep(2)  # Slurm refuses to start a job in the second in which it revoked its credential.
    alpha.run("scontrol", "update", f"JobId={number}", "StartTime=now")
    said = finished(alpha, number, tmp_path)
    (step,) = re.findall(r"Stopped by SIGUSR1, with a checkpoint of step (\d+)\..* Requeueing", said)
    assert f"resumes after step {step}," in said
    assert [record["step"] for record in records(run)] == [*range(1, 501)]
    assert not differences(results(said)["figures"], plain_results(tmp_path / "train.py")["figures"])


def test_a_submitted_job_gets_its_text_as_typed_and_opens_no_port_to_other_hosts(
    slurm, job, corpus, one_device, tmp_path
):
    folder, name = tmp_path / "it's $(touch pwned)", "x \"y\" 'z' #\\ $(touch pwned) %j"
    folder.mkdir()
    options = ["--cpus", 2, "--time", 30, "--setup", "echo set up", "--sbatch", f"--job-name={name}"]
    options += ["--sbatch", "-w alpha"]
    alpha, beta = slurm

    def ports():
        return {int(line.split()[3].rpartition(":")[2]) for line in alpha.shell("ss -Hltn").splitlines()}

    before = ports()
    number = alpha.run(*COMMAND, "submit", *options, *job.words, cwd=folder).stdout.strip()
    assert alpha.run("squeue", "--noheader", "--format=%j", "--jobs", number).stdout == f"{name}\n"
    further(job.run, lambda: waiting(alpha, number, folder))

    def accepts(port):
        return not beta.run("bash", "-c", f": < /dev/tcp/alpha/{port}", status=None).returncode

    assert accepts(6818) and ports() - before and not any(map(accepts, ports() - before))
    job.hurry()
    assert finished(alpha, number, folder).startswith("set up\n")
    assert parse_yaml((job.run / "recipe.yaml").read_bytes(), "")["data"]["train"] == str(corpus)
    assert len(records(job.run)[0]["peak_bytes"]) == 2
    np.testing.assert_allclose(losses(job.run), one_device, rtol=1e-5)


def test_tasks_of_srun_make_one_run_which_saves_when_they_are_terminated(slurm, job, one_device, tmp_path):
    alpha, _ = slurm
    number = alpha.run("sbatch", "--parsable", EXAMPLES / "per-task.sbatch", *job.words, cwd=tmp_path).stdout
    number = number.strip()
    further(job.run, lambda: waiting(alpha, number, tmp_path))
    alpha.run("scancel", "--signal=TERM", f"{number}.0")
    eventually(lambda: state(alpha, number) == "FAILED")
    said, found = (tmp_path / f"slurm-{number}.out").read_text(), losses(job.run)
    assert f"Stopped by SIGTERM after step {len(found)}, with a checkpoint." in said
    assert said.count("Devices:") == 1 and "(alpha:1, beta:1" in said
    np.testing.assert_allclose(found, one_device[: len(found)], rtol=1e-5)


@pytest.mark.parametrize("plugin", ["none", "pmi2"])
def test_the_wrong_mpi_plugin_is_refused_with_the_flag_to_use(slurm, recipe, tmp_path, plugin):
    command = ["srun", f"--mpi={plugin}", "--nodes=2", *COMMAND, "launch", *recipe]
    assert slurm[0].run(*command, status=2, cwd=tmp_path).stderr.count("srun --mpi=pmix") == 1
    assert not list(tmp_path.iterdir())


def test_with_a_gpu_for_each_task_every_rank_runs_in_the_task_that_sees_it(
    slurm, recipe, tmp_path, monkeypatch
):
    """Slurm and its tasks are real. The GPUs are not, so each rank ends where it would load TensorFlow."""
    (tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\n[ "$1" = -L ] || for i in 0 1; do echo "$i, GPU-$(hostname)-$i, A100, 40000, 8.0"; done\n'
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "sitecustomize.py").write_text(
        "import os, pathlib, sys\n"
        "def note(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'tensorflow' and 'MGPU_JOB' in os.environ:\n"
        "        from mpi4py.MPI import COMM_WORLD as world\n"
        "        names = 'SLURM_PROCID', 'CUDA_VISIBLE_DEVICES', 'NCCL_P2P_DISABLE', 'NCCL_SOCKET_IFNAME'\n"
        "        seen = world.allgather(' '.join(map(os.environ.get, names)))\n"
        "        raise sys.modules['mgpu.errors'].InputError(', '.join(seen))\n"
        "sys.addaudithook(note)\n"
    )
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{TESTS / 'fakes'}", prepend=os.pathsep)
    monkeypatch.setenv("MGPU_CACHE", str(tmp_path / "cache"))  # So that the model is traced inside a task.
    command = ["srun", "--mpi=pmix", "--nodes=2", "--ntasks=4", "--gpus-per-task=1", *COMMAND, "launch"]
    said = slurm[0].run(*command, *recipe, status=2, cwd=tmp_path).stderr
    assert "mgpu: 0 0 1 =eth0, 1 1 1 =eth0, 2 0 1 =ens5, 3 1 1 =ens5\n" in said
    assert "4 x A100 (alpha:2, beta:2" in said and "--gpus-per-node" in said


def test_the_planner_keeps_the_heavy_traffic_inside_hosts():
    def plan(gbps, *pins):
        recipe = load(find("lstm_lm"), ["train.precision=float32", "train.batch_size=512", *pins])
        hardware = replace(of_instance(instances()["p3.16xlarge"]), hosts=(4, 4), network_gbps=gbps)
        return Planner(RecipeWorkload(recipe, prepare(recipe.task())), hardware).plan()

    fast, slow = plan(1000), plan(0.1)
    assert fast.layout.data == 8 and slow.step_seconds > fast.step_seconds
    assert plan(0.1, "parallel.data=8").step_seconds > 1.5 * slow.step_seconds
    layout = slow.layout
    groups = [*map(layout.vocab_group, range(8)), *(layout.holders((s,), None) for s in range(layout.stages))]
    assert all(len({rank // 4 for rank in group}) == 1 for group in groups)
