"""What is being planned, and one candidate way to run it."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from mgpu.engine.layout import GPU_PIECE, PIECE, Layout
from mgpu.engine.split import Splitter
from mgpu.plan.profile import BucketProfile, PassProfile, Profile, Rates
from mgpu.recipe.settings import Offload, Parallel, Precision, Recompute, Shard, Xla


@dataclass(frozen=True)
class Sampled:
    """One batch of the training data."""

    rows: int
    lengths: tuple[int, ...]
    tokens: int


@dataclass(frozen=True, eq=False)
class Problem:
    """A model, its batches and the devices."""

    profile: Profile
    rates: Rates
    devices: int
    memory: int
    cores: int | None
    """That all ranks share, if they are CPU ranks."""
    precision: Precision
    xla: Xla
    slots: int
    """The optimizer's numbers for each weight."""
    batch_size: int
    longest: tuple[int, ...]
    batches: tuple[Sampled, ...]
    pins: Parallel
    hosts: tuple[int, ...] = ()
    """The devices on each host, if there are several."""
    network_gbps: float = 0
    """GB/s from one host to the others."""
    host_memory: float = math.inf
    """The bytes that each device may offload to its host."""

    @property
    def itemsize(self) -> int:
        return 4 if self.precision == "float32" else 2

    @property
    def loss_tile(self) -> int:
        """Small enough for a processor's cache, or large enough to fill a GPU; and at most 64 tiles."""
        rows = self.profile.loss.table[0] if self.profile.loss else 0
        return max(2048 if self.cores else 16384, 1 << (rows // 64).bit_length())

    @property
    def piece(self) -> int:
        return PIECE if self.cores else GPU_PIECE


class Storage(NamedTuple):
    """Where the weights and their training state lie."""

    shard: Shard = "optimizer"
    offload: Offload = "none"


class Held(NamedTuple):
    """A bucket on one of the ranks that hold it."""

    bucket: BucketProfile
    elements: float
    """All of them, or a table's that this rank has."""
    holders: int
    sharded: bool


@dataclass(frozen=True)
class Choice:
    """One way to run a problem."""

    problem: Problem
    layout: Layout
    along_time: bool
    starts: tuple[int, ...]
    """The index of each stage's first link."""
    recompute: tuple[Recompute, ...]
    """For each link."""
    loss_chunk: int
    storage: Storage

    @functools.cached_property
    def splitter(self) -> Splitter:
        problem = self.problem
        return Splitter(self.layout, problem.batch_size, problem.longest, self.along_time)

    @functools.cached_property
    def spans(self) -> list[range]:
        """The links of each stage."""
        return [range(*ends) for ends in itertools.pairwise([*self.starts, len(self.recompute)])]

    @functools.cached_property
    def stage_of(self) -> dict[str, int]:
        return {
            self.problem.profile.links[i].name: stage for stage, span in enumerate(self.spans) for i in span
        }

    @classmethod
    def placed(cls, problem: Problem, layout: Layout, starts: tuple[int, ...], storage: Storage) -> "Choice":
        """A choice that says only where the weights lie."""
        nothing: list[Recompute] = ["none"] * len(problem.profile.links)
        return cls(problem, replace(layout, microbatches=1), False, starts, tuple(nothing), 0, storage)

    @functools.cached_property
    def placement(self) -> "Choice":
        """It stands for all choices that put the weights in the same places, as a key for caches."""
        return Choice.placed(self.problem, self.layout, self.starts, self.storage)

    def passes(self, index: int) -> list[PassProfile]:
        return self.problem.profile.links[index].passes[self.recompute[index]]

    def crossing(self, index: int) -> set[str]:
        """The tensors that exist between link `index` and the one before it."""
        return self.problem.profile.crossing[index]

    def returning(self, index: int) -> set[str]:
        """The gradients that go back from link `index` to the one before it."""
        return self.problem.profile.returning[index]

    def stages(self, bucket: BucketProfile) -> tuple[int, ...]:
        return tuple(sorted({self.stage_of[user] for user in bucket.users}))

    def is_sharded(self, bucket: BucketProfile) -> bool:
        return self.storage.shard == "weights" and self.layout.can_shard(self.stages(bucket), bucket.by_rows)

    def buckets(self, stage: int) -> Iterator[Held]:
        for bucket in self.problem.profile.buckets:
            stages = self.stages(bucket)
            if stage in stages:
                shards = self.layout.vocab if bucket.by_rows else 1
                holders = len(stages) * self.layout.data // shards
                yield Held(bucket, bucket.elements / shards, holders, self.is_sharded(bucket))
