"""What a model gives to mgpu: its data, and a chain of blocks that ends in a loss.

Blocks pass tensors to each other by name and may read any field of the batch. They never see a rank or a
device. This module does not import TensorFlow, so a task can check its settings and data without it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import keras
    import numpy as np

    from mgpu.layers.vocabulary import Softmax, Table

Split = Literal["train", "valid"]
Fields = dict[str, "np.ndarray"]

PADDING = -1
"""The id that looks up a zero vector and, as a target, carries no loss."""

NOISE = "noise"
"""The field that the engine adds to each batch: one random key a row, for `mgpu.layers.dropout`."""


@dataclass(frozen=True)
class Block:
    """A Keras layer that maps the tensors named in `reads` to the floating-point ones named in `writes`.

    With `carries_state`, the layer also takes the tensors of its `initial_state(rows)` after its inputs,
    and returns their final values after its outputs.
    """

    layer: keras.Layer
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    carries_state: bool = False

    @property
    def name(self) -> str:
        return self.layer.name


@dataclass(frozen=True)
class Lookup:
    """Writes the table's rows for the field `ids`, under its own name."""

    name: str
    table: Table
    ids: str

    @property
    def reads(self) -> tuple[str, ...]:
        return ()

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.name,)


@dataclass(frozen=True)
class Loss:
    """The cross-entropy of the field `targets` given `hidden`, summed and divided by `mean_over`'s count."""

    layer: Softmax
    hidden: str
    targets: str
    mean_over: Literal["examples", "tokens"]

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.hidden,)

    @property
    def writes(self) -> tuple[str, ...]:
        return ()


Link = Block | Lookup | Loss


@dataclass(frozen=True)
class Network:
    """`causal` promises that time is the first axis of every field and tensor, and that the past reaches
    the future only through carried state. A pipeline may then cut the batch along time."""

    chain: Sequence[Link]
    causal: bool = False


class Examples(ABC):
    """One split of a data set."""

    lengths: np.ndarray
    """[example, axis]: the length on each padded axis. The last axis counts the target tokens."""

    sort_window: int = 1
    """How many batches' worth of shuffled examples are sorted by length together."""

    @abstractmethod
    def collate(self, indices: np.ndarray, rows: int, lengths: Sequence[int]) -> Fields:
        """The fields of these examples, padded to `rows` rows and these lengths."""


class Task(ABC):
    """A model with its data. A recipe's `model.name` names a callable that returns one.

    The callable takes `model` and `data`, whose annotations give the settings of those recipe sections.
    """

    @abstractmethod
    def preparation(self) -> Sequence[Any]:
        """Everything that `prepare` depends on. A path stands for its file's contents."""

    @abstractmethod
    def prepare(self, folder: Path) -> list[str]:
        """Checks the data and stores it in `folder`, ready to map. Returns notes for the user.

        JSON files in `folder`, such as dictionaries, are kept with the run.
        """

    @abstractmethod
    def examples(self, folder: Path, split: Split) -> Examples | None:
        """Opens a prepared split, or returns None if there is none."""

    @abstractmethod
    def network(self, folder: Path) -> Network:
        """Creates the layers. The engine holds their weights, so this allocates nothing."""

    def shorter(self, length: int) -> str | None:
        """The override, as `key=value`, that keeps every padded axis within `length`, if there is one."""
        return None

    def economies(self) -> list[str]:
        """Overrides that would save memory, for the planner to try when nothing fits."""
        return []

    def samples(self, folder: Path, count: int, predict: Callable[[Fields], np.ndarray]) -> list[str]:
        """Lines that show what the model has learnt. `predict` gives the likeliest id for each target."""
        return []
