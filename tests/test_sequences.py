"""Seeded sequences of launches into one run folder, beside a plain account of what the user has asked for.

The default suite draws one short sequence. `--matrix` draws many, and a test's id holds its seed.
"""

import random
import signal
import subprocess
from pathlib import Path

from helpers import COMMAND, eventually, mgpu, records, sets
from mgpu.run.checkpoints import Checkpoints, verify
from test_relaunch import snapshot, write_project

RUN = Path("run")
LAUNCH = ["launch", "mine.yaml", "--out", "run"]
CHOICES = {
    "train.learning_rate": [0.3, 0.01, 0.0001],
    "train.keep_checkpoints": [1, 3, 1000],
    "train.checkpoint_every": [1, 2, 1000],
    "data.valid": ["text.txt", "other.txt"],
}
TRAINING = ["train", "interrupt", "kill"]
IDLE = ["dry_run", "finished", "refused", "lose_the_link"]


def pytest_generate_tests(metafunc):
    long = metafunc.config.getoption("--matrix")
    metafunc.parametrize(("seed", "rounds"), [(seed, 3) for seed in range(1, 9)] if long else [(0, 1)])


class User:
    def __init__(self, seed):
        self.chance, self.checkpoints = random.Random(seed), Checkpoints(RUN / "checkpoints")
        self.recipe = {key: self.chance.choice(values) for key, values in CHOICES.items()}
        self.overrides = {}
        """For each key, its value and what the recipe said when it was given."""
        self.files, self.lines, self.valid, self.former_bests = {}, set(), None, set()

    def latest(self):
        return max(self.checkpoints.steps(), default=0)

    def best(self):
        return self.checkpoints.latest().best_step if self.latest() else None

    def another(self, key):
        current = self.overrides[key][0] if key in self.overrides else self.recipe[key]
        return self.chance.choice([value for value in CHOICES[key] if value != current])

    def change_keys(self, count):
        """Edits the recipe, and returns new overrides."""
        for key in self.chance.sample(list(CHOICES), self.chance.randrange(2)):
            self.recipe[key] = self.another(key)
        train = ", ".join(f"{key[6:]}: {x}" for key, x in self.recipe.items() if key.startswith("train."))
        Path("mine.yaml").write_text(
            f"extends: base.yaml\ndata: {{valid: {self.recipe['data.valid']}}}\n"
            f"train: {{{train}, patience: 1000000}}\n"
        )
        return {key: self.another(key) for key in self.chance.sample(list(CHOICES), count)}

    def leave_a_file(self):
        folders = [RUN, RUN / "logs", RUN / "data", RUN / "checkpoints", self.checkpoints.path(self.latest())]
        path = self.chance.choice(folders) / f"mine-{len(self.files)}{self.chance.choice(['.txt', '.json'])}"
        self.files[path] = f"My file {path}"
        path.write_text(self.files[path])

    def act(self, action, count):
        given = self.change_keys(count)
        print(action, given, "with the recipe", self.recipe)
        command = [*LAUNCH, *sets(*(f"{key}={value}" for key, value in given.items()))]
        if action in IDLE:
            before = snapshot(".")
            getattr(self, action)(command)
            assert snapshot(".") == before
        else:
            self.check_training(action, command, given)
        assert {path: path.read_text() for path in self.files} == self.files
        kept = [RUN / "metrics.jsonl", *RUN.glob("logs/undone-metrics.jsonl")]
        lines = {line for path in kept for line in path.read_text().splitlines()}
        assert self.lines <= lines
        self.lines = lines

    def check_training(self, action, command, given):
        self.overrides = {key: pair for key, pair in self.overrides.items() if pair[1] == self.recipe[key]}
        self.overrides |= {key: (value, self.recipe[key]) for key, value in given.items()}
        asked = self.recipe | {key: value for key, (value, _) in self.overrides.items()}
        if asked["data.valid"] != self.valid:
            self.former_bests.add(self.best())
        self.valid, start, history = asked["data.valid"], self.latest(), records(RUN)
        weights = {step: self.weights(step) for step in self.checkpoints.steps()}

        getattr(self, action)(command)

        steps, found = self.checkpoints.steps(), records(RUN)
        assert [record["step"] for record in found] == list(range(1, len(found) + 1))
        assert found[:start] == history[:start] and len(found) >= steps[-1] >= start
        assert {record["learning_rate"] for record in found[start:]} == {asked["train.learning_rate"]}
        assert steps[-1] == len(found)
        assert {self.best(), *self.former_bests} - {None} <= set(steps)
        for step, content in weights.items():
            if step in steps:
                assert self.weights(step) == content
            else:
                assert sum(later > step for later in steps) >= asked["train.keep_checkpoints"]
        for step in steps:
            verify(self.checkpoints.path(step))

    def weights(self, step):
        return (self.checkpoints.path(step) / "weights.safetensors").read_bytes()

    def train(self, command):
        mgpu(*command, "--steps", self.latest() + self.chance.randrange(3, 8))

    def stop(self, command, number):
        """Some steps after the output has closed, or with the output open."""
        closed = self.chance.random() < 0.7
        with (
            Path("said").open("w") as log,
            subprocess.Popen(
                [*COMMAND, *command],
                stderr=subprocess.PIPE if closed else log,
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # The suite may ignore it.
            ) as launcher,
        ):
            if closed:
                launcher.stderr.close()
            goal = len(records(RUN)) + self.chance.randrange(4, 9)
            eventually(lambda: launcher.poll() is not None or len(records(RUN)) >= goal)
            launcher.send_signal(number)
        return launcher.returncode

    def interrupt(self, command):
        number = self.chance.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2])
        assert self.stop(command, number) == 128 + number

    def kill(self, command):
        assert self.stop(command, signal.SIGKILL) == -signal.SIGKILL
        subprocess.run(["flock", RUN / ".lock", "true"], check=True)  # Until the ranks are gone.
        self.train(command)

    def dry_run(self, command):
        mgpu(*command, "--dry-run")

    def finished(self, command):
        assert "nothing to train" in mgpu(*command, *sets("train.validate_every=99999"), "--steps", 1).stderr

    def refused(self, command):
        mgpu(*command, *sets(self.chance.choice(["train.seed=2", "data.train=other.txt"])), status=2)

    def lose_the_link(self, command):
        Path("disk").rename("unmounted")
        if self.chance.random() < 0.5:
            Path("disk").mkdir()
        mgpu(*command, "--steps", 1, status=2)
        Path("unmounted").replace("disk")


def test_no_sequence_of_launches_loses_what_the_user_did_not_give_up(tmp_path, monkeypatch, seed, rounds):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    Path("mine.yaml").rename("base.yaml")
    Path("other.txt").write_text(" ".join(reversed(Path("text.txt").read_text().split())))
    user = User(seed)
    user.act("train", len(CHOICES))
    (RUN / "checkpoints").rename("disk")
    (RUN / "checkpoints").symlink_to(tmp_path / "disk")
    actions = (TRAINING + IDLE) * rounds
    for action in user.chance.sample(actions, len(actions)):
        user.leave_a_file()
        user.act(action, user.chance.randrange(3))
