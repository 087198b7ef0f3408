"""The options that `launch` and `plan` share, turned into a recipe and devices."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from mgpu.cluster import hosts, pool, slurm, tasks
from mgpu.cluster.hosts import Entry
from mgpu.errors import InputError, near_miss
from mgpu.plan.hardware import Hardware
from mgpu.recipe.load import Recipe, find
from mgpu.recipe.overrides import Resolved, resolve
from mgpu.recipe.settings import PLACEMENT
from mgpu.run.folder import RunFolder, require_asked
from mgpu.units import parse_size
from mgpu.worker.job import Device


def layout_overrides(text: str) -> list[str]:
    pins = {}
    for entry in filter(str.strip, text.split(",")):
        key, _, value = map(str.strip, entry.partition("="))
        if key not in PLACEMENT:
            raise InputError(f"--layout has no key {key}. {near_miss(key, PLACEMENT)}")
        if key in pins or not value.isdecimal() or int(value) < 1:
            raise InputError(f"--layout needs {key} once, as a whole number from 1: for example {key}=2.")
        pins[key] = int(value)
    return [f"parallel.{key}={value}" for key, value in pins.items()]


@dataclass(frozen=True)
class Options:
    """The command-line options that choose a recipe and the devices to run it on."""

    recipe: str
    gpus: int | None
    cpus: int | None
    memory: str | None
    layout: str | None
    overrides: tuple[str, ...]
    hosts: str | None = None
    hostfile: Path | None = None
    processes: int | None = None
    """horovodrun's -np, which counts GPUs where there are any."""
    min_devices: int | None = None
    """The fewest devices that a run may go on with, after losing others."""
    profile: bool = False
    resume: bool = False
    """A recipe resumes in any case."""

    def __post_init__(self) -> None:
        if self.gpus and self.cpus:
            raise InputError("--gpus and --cpus exclude each other. Give one of them.")
        if self.processes and (self.gpus or self.cpus):
            raise InputError("-np, --gpus and --cpus all count the ranks. Give one of them.")
        if self.hosts is not None and self.hostfile:
            raise InputError("--hosts and --hostfile exclude each other. Give one of them.")

    @property
    def cap(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory)

    def load(self) -> Recipe:
        return self.resolve(None).recipe

    def resolve(self, run: RunFolder | None) -> Resolved:
        """The recipe, with the overrides that `run` keeps from earlier launches."""
        require_asked(find(self.recipe), self.overrides)
        given = [*self.overrides, *layout_overrides(self.layout or "")]
        return resolve(find(self.recipe), given, run.earlier() if run else None)

    def named_hosts(self) -> list[Entry]:
        if self.hostfile:
            return hosts.from_file(self.hostfile)
        return [] if self.hosts is None else hosts.from_option(self.hosts)

    @property
    def elsewhere(self) -> bool:
        """Whether other hosts than this one may have a part."""
        return bool(self.hosts or self.hostfile or "SLURM_JOB_ID" in os.environ)

    def devices(self) -> tuple[list[Device], Hardware, str]:
        """The devices at hand: for the ranks, for the planner, and in words."""
        named = self.named_hosts()
        if named and tasks.entries():
            raise InputError("srun has chosen the hosts. Leave out --hosts and --hostfile, or srun.")
        allocated = slurm.nodes()
        routes = {entry.name: entry.route for entry in allocated}  # Slurm's nodes may refuse ssh.
        named = [replace(entry, route=routes.get(entry.name, entry.route)) for entry in named]
        return pool.assemble(
            named or tasks.entries() or allocated,
            tasks=bool(tasks.entries()),
            gpus=bool(self.gpus) if self.gpus or self.cpus else None,
            total=self.gpus or self.cpus or self.processes,
            cap=self.cap,
        )
