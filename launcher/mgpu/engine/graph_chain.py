"""A chain whose blocks are pieces of a script's traced graph. It is plain data, and can be sent to a rank."""

from dataclasses import dataclass, field

import tensorflow as tf

from mgpu.engine.chain import Chain, Specs
from mgpu.engine.subgraphs import SerializedGraph
from mgpu.layers.vocabulary import CrossEntropy
from mgpu.model import Link, Lookup, Loss

FIRST_ROW, ROW_COUNTS, SHARE = "first row", "row counts", "share"
"""The fields that place a part in its batch. `ROW_COUNTS` are the part's and the batch's. A part without rows
is given the batch's first row to work on, and has a `SHARE` of zero."""


@dataclass(frozen=True)
class Weight:
    """What the engine needs to know of a script's variable."""

    path: str
    shape: tuple[int, ...]
    trainable: bool
    dtype: tf.DType
    """In which the passes read it."""
    state_dtype: tf.DType = tf.float32
    """The variable's own type. A frozen one needs no wider copy, and has `dtype` here."""

    @property
    def layer(self) -> str:
        """The name of the layer that has it. A recurrent layer stands for its cell."""
        return self.path.replace("_cell/", "_cell ").split("/")[-2:][0]


@dataclass(frozen=True, eq=False)
class GraphBlock:
    """A block with its backward pass. The groups of its `graph` are those of a `BlockGraph`."""

    name: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    gradient_reads: tuple[str, ...]
    gradient_writes: tuple[str, ...]
    weights: list[Weight]
    graph: SerializedGraph
    carries_state = False


@dataclass(frozen=True)
class GraphTable:
    """A script's variable in the place of a `Table`."""

    rows: Weight

    @property
    def size(self) -> int:
        return self.rows.shape[0]

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def weights(self) -> list[Weight]:
        return [self.rows]


@dataclass(frozen=True)
class GraphSoftmax(CrossEntropy):
    """A script's variables in the place of a `Softmax`."""

    name: str
    table: GraphTable
    bias: Weight

    @property
    def weights(self) -> list[Weight]:
        return [self.table.rows, self.bias]


@dataclass(frozen=True)
class GraphLookup(Lookup):
    """A lookup whose table may get its gradient as slices, and then gets none from the chain."""

    dense: bool = False


@dataclass(frozen=True)
class TokenLoss(Loss):
    """A loss that hands each token's loss on, and if a second name is given, its likeliest class."""

    outputs: tuple[str, ...] = ()

    @property
    def writes(self) -> tuple[str, ...]:
        return self.outputs


@dataclass(eq=False)
class GraphChain(Chain):
    """The links of one of a script's steps."""

    links: list[Link]
    specs: Specs
    fields: set[str]
    dtype: tf.DType
    separable: bool
    """Whether each part of the batch goes through it alone, so that there may be micro-batches."""
    results: frozenset[str] = frozenset()
    causal: bool = False
    states: dict[str, list[tf.TensorSpec]] = field(default_factory=dict)

    def storage_dtype(self, weight: Weight) -> tf.DType:
        return weight.dtype

    def state_dtype(self, weight: Weight) -> tf.DType:
        return weight.state_dtype

    def gradient_reads(self, link: Link) -> tuple[str, ...]:
        if isinstance(link, GraphLookup):
            return link.writes if link.dense else ()
        return link.gradient_reads if isinstance(link, GraphBlock) else ()

    def gradient_writes(self, link: Link) -> tuple[str, ...]:
        if isinstance(link, GraphBlock):
            return link.gradient_writes
        read = {name for other in self.links for name in self.gradient_reads(other)}
        return tuple(name for name in link.reads if name in read)
