"""`mgpu submit`: checks a launch, writes it as a Slurm job script, and hands that to sbatch."""

import itertools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mgpu.cli import script
from mgpu.cli.console import say
from mgpu.cli.launch import run_folder
from mgpu.cli.options import Options
from mgpu.cluster import batch, slurm
from mgpu.cluster.remote import PYTHON
from mgpu.errors import InputError
from mgpu.files import unused
from mgpu.frontends.python import Program

_WARNING_SECONDS = 300
"""The warning comes this long before the time limit: enough for a step, a validation and a save."""
_REFUSED_RESOURCES = re.compile(r"memory|--mem|cpu|node configuration", re.IGNORECASE)
"""sbatch's words for a request that no node or account can meet. It has then queued nothing."""


@dataclass(frozen=True, kw_only=True)
class Submission(Options):
    """A launch, with the options of the Slurm job that is to run it."""

    words: tuple[str, ...]
    steps: int | None
    out: Path | None
    transport: str
    nodes: int
    time: str | None
    partition: str | None
    account: str | None
    sbatch: tuple[str, ...]
    setup: tuple[str, ...]

    def _each_node(self) -> int | None:
        total = self.gpus or self.cpus
        if total and total % self.nodes:
            raise InputError(
                f"{'--gpus' if self.gpus else '--cpus'} {total} counts the ranks on all {self.nodes} nodes "
                f"together. Give a multiple of {self.nodes}."
            )
        return total // self.nodes if total else None

    def _directives(self, name: str, resumes: bool) -> list[batch.Directive]:
        """GPUs are asked for by node, so that NCCL can reach them all. Of two options, the last wins."""
        own = {
            "--job-name": "".join(c if c.isprintable() else "_" for c in name),
            "--nodes": self.nodes,
            "--ntasks-per-node": self._each_node(),
            "--gpus-per-node": self._each_node() if self.gpus else None,
            "--time": self.time,
            "--partition": self.partition,
            "--account": self.account,
        }
        found: list[batch.Directive] = [(option, str(value)) for option, value in own.items() if value]
        if resumes:
            warning = min(_WARNING_SECONDS, _seconds(self.time) // 4 or _WARNING_SECONDS)
            found += [("--signal", f"B:USR1@{warning}"), ("--requeue", None), ("--open-mode", "append")]
        return found

    def _command(self, program: Program | None) -> list[list[str]]:
        """The ranks are counted as the job starts, since a requeued job may get another number of nodes."""
        ranks = batch.Code(f"$((SLURM_JOB_NUM_NODES * {each}))") if (each := self._each_node()) else None
        given = [
            ("--gpus" if self.gpus else "--cpus", ranks),
            ("--memory", self.memory),
            ("--layout", self.layout),
            *(("--set", override) for override in self.overrides),
            ("--steps", self.steps),
            ("--out", self.out),
            ("--transport", None if self.transport == "auto" else self.transport),
            ("--min-devices", self.min_devices),
        ]
        options = [[option, x if isinstance(x, str) else str(x)] for option, x in given if x]
        if self.resume:
            options.append(["--resume"])
        elif program and not script.imports_horovod(program):
            options.append([batch.Code("${SLURM_RESTART_COUNT:+--resume}")])  # Only a requeued job has it.
        target = ["python", *program.words] if program else [self.recipe]
        return [[*PYTHON, "mgpu", "launch"], *options, ["--", *target]]

    def submit(self, dry_run: bool) -> None:
        program = script.program(self.recipe, self.words)
        folder = run_folder(program or self.recipe, self.out)
        if not program:  # A mistake should show now, not after hours in the queue.
            self.resolve(folder)
        given, ranks = [batch.parse(option) for option in self.sbatch], self._each_node()
        gpus, cpus = (ranks, None) if self.gpus else (None, ranks)
        wanted = batch.default_resources(gpus, cpus, self.cap, given)
        run = folder.path
        directives = self._directives(run.name, resumes=not (program and script.imports_horovod(program)))

        def job_script(asked: list[batch.Directive]) -> str:
            return batch.script([*directives, *asked, *given], Path.cwd(), self.setup, self._command(program))

        if dry_run:
            sys.stdout.write(job_script(wanted))
            return
        job, text = _queued(job_script, wanted)
        print(job)
        copy = unused(run.with_name(f"{run.name}.sbatch"))
        copy.write_text(text)
        say(f"Submitted job {job}. Its script is {copy}, and its run folder {run}.")


def _queued(
    job_script: Callable[[list[batch.Directive]], str], wanted: list[batch.Directive]
) -> tuple[str, str]:
    """The job's id and script. A cluster may have smaller nodes than `wanted`, or not count memory."""
    counts = range(len(wanted), -1, -1)
    for asked in (list(kept) for count in counts for kept in itertools.combinations(wanted, count)):
        try:
            answer = slurm.ask("sbatch", "--parsable", text=job_script(asked))
            break
        except InputError as error:
            if not (asked and _REFUSED_RESOURCES.search(str(error))):
                raise
    if refused := [f"{option}={value}" for option, value in wanted if (option, value) not in asked]:
        say(
            f"Slurm refused {' and '.join(refused)}, so the cluster's default applies. "
            "If that is too little, ask for another amount with --sbatch.",
            "yellow",
        )
    return answer.strip().partition(";")[0], job_script(asked)


def _seconds(limit: str | None) -> int:
    """The length of a limit that is given in minutes, and so may be short. Any other gives 0."""
    short = re.fullmatch(r"(?:0+:(?=\d+:))?(\d+)(?::(\d+))?", limit or "")
    return 60 * int(short[1]) + int(short[2] or 0) if short else 0
