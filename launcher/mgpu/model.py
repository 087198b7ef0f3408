"""What a model gives to mgpu: its data, a chain of blocks that ends in a loss, and its use once trained.

Blocks pass tensors to each other by name and may read any field of the batch. They never see a rank or a
device. This module does not import TensorFlow, so a task can check its settings and data without it.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from mgpu.errors import InputError
from mgpu.recipe.settings import Settings

if TYPE_CHECKING:
    import keras
    import numpy as np
    import tensorflow as tf

    from mgpu.inference.trained import Trained, Values
    from mgpu.layers.vocabulary import Softmax, Table

Split = Literal["train", "valid"]
Fields = dict[str, "np.ndarray"]

PADDING = -1
"""The id that looks up a zero vector and, as a target, carries no loss."""

NOISE = "noise"
"""The field that the engine adds to each batch: one random key a row, for `mgpu.layers.noise`."""

STEP = "step"
"""The field in which the engine gives every row the training step, from 1."""


class _OfLayer:
    """A link that takes its name and its weights from a Keras layer."""

    layer: keras.Layer

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def weights(self) -> list[keras.Variable]:
        return self.layer.weights


@dataclass(frozen=True)
class Block(_OfLayer):
    """A Keras layer that maps the tensors named in `reads` to the floating-point ones named in `writes`.

    With `carries_state`, the layer also takes the tensors of its `initial_state(rows)` after its inputs,
    and returns their final values after its outputs.
    """

    layer: keras.Layer
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    carries_state: bool = False


@dataclass(frozen=True)
class Lookup:
    """Writes the table's rows for the field `ids`, under its own name."""

    name: str
    table: Table
    ids: str
    reads = ()

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def weights(self) -> list[keras.Variable]:
        return self.table.weights


@dataclass(frozen=True)
class Loss(_OfLayer):
    """The cross-entropy of the field `targets` given `hidden`, summed and divided by `mean_over`'s count."""

    layer: Softmax
    hidden: str
    targets: str
    mean_over: Literal["examples", "tokens"]
    scales: str | None = None
    """A float32 field like `targets`, by which each token's loss is multiplied."""

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.hidden,)

    @property
    def writes(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True)
class Total:
    """Any other loss: the sum of a block's float32 `costs`, zero on padding, over `mean_over`'s count."""

    costs: str
    mean_over: Literal["examples", "tokens"]
    name = "total"
    writes = weights = ()

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.costs,)


Link = Block | Lookup | Loss | Total


@dataclass(frozen=True)
class Network:
    """A model, as a chain of links that ends in a loss.

    `causal` promises that time is the first axis of every field and tensor, and that the past reaches
    the future only through carried state. A pipeline may then cut the batch along time."""

    chain: Sequence[Link]
    causal: bool = False


class Examples(ABC):
    """One split of a data set."""

    lengths: np.ndarray
    """[example, axis]: the length on each padded axis. The last axis counts the target tokens."""

    order: Literal["shuffled", "shortest first", "streams"] = "shuffled"
    """With `streams`, each example continues the one before. Every row of the batch then reads its own
    stretch of them, and carries its blocks' state from step to step, without a gradient, for an epoch."""

    sort_window: int = 1
    """How many batches' worth of shuffled examples are sorted by length together."""

    @abstractmethod
    def collate(self, indices: np.ndarray, rows: int, lengths: Sequence[int]) -> Fields:
        """The fields of these examples, padded to `rows` rows and these lengths."""


@dataclass(frozen=True)
class Scored:
    """The scores of a decoded split, and its outputs."""

    scores: dict[str, float] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    """The text that was scored, one line for each example."""


class Generator(ABC):
    """What a trained model does on one device."""

    functions: dict[str, Callable[..., dict[str, tf.Tensor]]]
    """Made by `Trained.function`. These are what `mgpu export` writes, so generate through them alone."""

    @abstractmethod
    def generate(self, inputs: Sequence[Path], options: Any) -> Iterator[str]:
        """Text for standard output, as it comes. `options` is the task's `generation`."""

    def measures(self, values: Values) -> dict[str, tuple[Any, Any]]:
        """Figures of one batch besides its loss, each as a sum and the count that it is a mean over."""
        return {}

    def score(self, files: Any, examples: Examples, options: Any) -> Scored:
        """The task's `metrics` of a split, which need decoding. `options` is the task's `decoding`."""
        return Scored()


@dataclass(frozen=True)
class Vocabulary:
    """Which token each row of some weights stands for. Fine-tuning matches the base's rows by it."""

    name: str
    """What the tokens are, for messages: "words"."""
    ids: Mapping[str, int]
    weights: Mapping[str, int]
    """Each weight's name, as in a checkpoint, and the axis that has one entry for each id."""


def _named_files(value: Any) -> list[Path]:
    """The paths in a key that was declared without a type, and so holds them as text."""
    if isinstance(value, list | tuple):
        return [path for item in value for path in _named_files(item)]
    return [Path(value)] if isinstance(value, str) and os.path.exists(value) else []


class Task(ABC):
    """A model with its data. A recipe's `model.name` names a callable that returns one.

    The callable takes `model` and `data`, whose annotations give the settings of those recipe sections.
    """

    model: Any
    data: Any
    """The recipe's sections. `files` below are a value of `data.train` or `data.valid`."""

    metrics: ClassVar[dict[str, Literal["highest", "lowest"]]] = {}
    """The scores that `train.validate_by` may name, and which end of each is best."""

    inexact: ClassVar[tuple[str, ...]] = ()
    """Suffixes of stored files that another processor or library may round differently. A resume does not
    compare them, so `store` should also write a digest of the files that they come from."""

    fixed_by_base: ClassVar[tuple[str, ...]] = ()
    """Keys such as `data.use_ulaw` that change what the weights mean, but no shape. Fine-tuning refuses a
    value that differs from its base's."""

    decoding: ClassVar[type[Settings]] = Settings
    generation: ClassVar[type[Settings]] = Settings
    """These two are the options of `mgpu evaluate` and `mgpu generate`."""

    def preparation(self) -> Sequence[Any]:
        """Everything that `learn` and `store` depend on. A path stands for all that lies there."""
        values = [x for section in (self.model, self.data) for key, x in section if key != "import_from"]
        return [*values, *(path for key in self.data.files for path in _named_files(getattr(self.data, key)))]

    def sample(self, folder: Path) -> dict[Split, Any]:
        """Writes the built-in data. Returns the files of each split."""
        raise InputError("This model has no built-in sample. Set data.train.")

    def learn(self, folder: Path, files: Any) -> None:  # noqa: B027
        """Writes what the training data decides, such as dictionaries or the statistics of features.

        These files are kept with the run. `network` and `generator` may read nothing else from `folder`.
        """

    def inherit(self, folder: Path, files: Any) -> str:
        """Takes the place of `learn` under `train.init_from`. `folder` already has what the base learnt.

        A task that changes a vocabulary here also gives `vocabularies`. Returns a note, which may be empty.
        """
        return ""

    def vocabularies(self, folder: Path) -> Sequence[Vocabulary]:
        """The vocabularies that the learnt files in `folder` describe. It may be the base's."""
        return []

    @abstractmethod
    def store(self, folder: Path, split: Split, files: Any) -> str:
        """Checks a split and stores it in `folder`, ready to map. Returns a note of how much is used."""

    @abstractmethod
    def examples(self, folder: Path, split: Split) -> Examples | None:
        """Opens a prepared split, or returns None if there is none."""

    @abstractmethod
    def network(self, folder: Path) -> Network:
        """Creates the layers. The engine holds their weights, so this allocates nothing."""

    def generator(self, folder: Path, trained: Trained) -> Generator | None:
        return None

    def signatures(self, files: Any, options: Any) -> dict[str, str]:
        """How those `metrics` are computed that have more than one way, for a split and a `decoding`.

        Two scores with different signatures are on different scales.
        """
        return {}

    def sound_in_float16(self) -> bool:
        """Whether activations and scaled gradients stay within float16's range.

        If so, `train.precision: auto` chooses float16 on GPUs that are fast in it and lack bfloat16.
        """
        return False

    def shorter(self, length: int) -> str | None:
        """The override, as `key=value`, that keeps every padded axis within `length`, if there is one."""
        return None

    def economies(self) -> list[str]:
        """Overrides that would save memory, for the planner to try when nothing fits."""
        return []

    def samples(self, folder: Path, count: int, predict: Callable[[Fields], np.ndarray]) -> list[str]:
        """Lines that show what the model has learnt. `predict` gives the likeliest id for each target."""
        return []
