"""How work is divided among ranks, and the plan that the engine follows. Free of TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

from pydantic import BaseModel, Field

from mgpu.recipe.settings import Offload, Precision, Recompute, Shard, Xla

T = TypeVar("T")

RECOMPUTE_SPAN = 8
"""Steps between the stored states of a recurrence that recomputes along time."""

SLOTS = {"adam": ("adam_m", "adam_v"), "sgd": (), "nesterov": ("momentum",)}
"""What each optimizer keeps for every weight."""

SHORT_TILE = 640
"""On CPU, compiling the loss for a tile of no more words, at each chunk size, costs more than it saves."""

PIECE = 1 << 21
"""Elements that the optimizer updates at once on CPU, which bounds its scratch memory."""

GPU_PIECE = 1 << 24
"""A GPU would finish a smaller piece long before the host has asked for the next."""


@dataclass(frozen=True)
class Layout:
    """How ranks divide the work: each runs one stage for one copy, and neighbouring copies share tables.

    Hosts hold consecutive ranks, so their order decides what stays inside a host.
    """

    data: int = 1
    stages: int = 1
    vocab: int = 1
    microbatches: int = 1
    by_pipeline: Annotated[bool, Field(exclude_if=lambda value: not value)] = False
    """Ranks go through all stages of one vocabulary group first, not through all copies of one stage."""

    def __str__(self) -> str:
        return f"data={self.data},stages={self.stages},vocab={self.vocab},microbatches={self.microbatches}"

    @property
    def ranks(self) -> int:
        return self.data * self.stages

    @property
    def stride(self) -> int:
        """From a rank to the one that runs its next stage."""
        return self.vocab if self.by_pipeline else self.data

    def place(self, rank: int) -> tuple[int, int]:
        """The rank's stage and copy."""
        row, offset = divmod(rank, self.stride)
        return row % self.stages, row // self.stages * self.stride + offset

    def in_batch_order(self, ranks: Sequence[Sequence[T]]) -> list[T]:
        """What each rank has of each micro-batch, by micro-batch, then by copy, and then by stage."""
        order = sorted(range(self.ranks), key=lambda rank: self.place(rank)[::-1])
        return [ranks[rank][micro] for micro in range(len(ranks[0])) for rank in order]

    def pairs(self) -> set[tuple[int, int]]:
        """The ranks that run consecutive stages of one copy."""
        return {(r, r + self.stride) for r in range(self.ranks) if self.place(r)[0] < self.stages - 1}

    def vocab_group(self, rank: int) -> tuple[int, ...]:
        first = rank - rank % self.vocab
        return tuple(range(first, first + self.vocab))

    def holders(self, stages: tuple[int, ...], shard: int | None) -> tuple[int, ...]:
        """The ranks that hold a weight used by `stages`, or that shard of a table."""
        copies = range(self.data) if shard is None else range(shard, self.data, self.vocab)
        places = [divmod(copy, self.stride) for copy in copies]
        return tuple(sorted((i * self.stages + s) * self.stride + j for s in stages for i, j in places))

    def can_shard(self, stages: tuple[int, ...], is_table: bool) -> bool:
        """Whether `shard: weights` divides a weight that these stages use. Only `vocab` divides a table."""
        return self.data > 1 and len(stages) == 1 and not is_table

    def rows(self, size: int, shard: int) -> range:
        """The rows that a shard holds of a table of `size`."""
        return range(size * shard // self.vocab, size * (shard + 1) // self.vocab)


class Cost(NamedTuple):
    """Seconds for the three passes over one micro-batch."""

    forward: float
    backward: float
    weights: float


class Plan(BaseModel):
    """All that the engine needs to know of the planner's choice."""

    layout: Layout
    precision: Precision
    xla: Xla
    stage_of: dict[str, int]
    """The stage of each block, in the chain's order."""
    recompute: dict[str, Recompute]
    shard: Shard = "optimizer"
    offload: Offload = "none"
    along_time: bool
    """Micro-batches are ranges of time, not sets of rows."""
    loss_chunk: int
    loss_tile: int
    """Words whose logits are made in one product."""
    piece: int = PIECE
    validation_parts: int = 1
    """Validation's batches are cut into this many, after it has run out of memory."""
    costs: list[Cost]
    """Each stage's cost. The schedule is ordered by these."""
