"""Recognising what the engine can shard: a large embedding, and a large product under cross-entropy."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from mgpu.frontends.keras.partition import graph as ir
from mgpu.frontends.keras.partition.facts import PerRow, Sizes
from mgpu.frontends.keras.partition.graph import Node, Origin, Value
from mgpu.frontends.keras.partition.lowering import CROSS_ENTROPY, Derivative, Slices, Step
from mgpu.frontends.keras.partition.placement import Placement
from mgpu.frontends.keras.partition.propagation import SHAPE_READERS
from mgpu.frontends.keras.partition.rows import RowSplit

LARGE_TABLE = 1000
"""Rows or classes from which a table is sharded."""

_READING = ("Identity", "Cast")
_BIASES = ("BiasAdd", "AddV2")
_FLAGS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}
_PRODUCTS = (*_FLAGS, "Einsum")


@dataclass(eq=False)
class ShardedLookup:
    """A gather from a table that a vocabulary group shares."""

    table: Value
    ids: Value
    node: Node
    """It stands for the lookup in the ranks' graph."""
    gradient: Value | None = None
    """That of the vectors, unless the table is frozen or the optimizer takes its gradient as slices."""


@dataclass(eq=False)
class ShardedLoss:
    """A product, a bias and a cross-entropy, whose logits never exist at once."""

    table: Value
    transposed: bool
    """Whether the script's variable has a column for each class, as a `Dense` kernel does, and not a row."""
    bias: Value | None
    targets: Value
    scales: Value | None
    """The gradient of each token's loss, in training."""
    path: list[Node]
    """From the cross-entropy back to the product."""


def _logits_shape(hidden: tf.Tensor, classes: int) -> tf.Tensor:
    return tf.concat([tf.shape(hidden)[:-1], [classes]], 0)


def _reshaped_shape(before: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """For a reshape that keeps the last axis."""
    wanted = tf.cast(wanted, tf.int32)
    return tf.where(wanted < 0, tf.reduce_prod(before[:-1]) // -tf.reduce_prod(wanted[:-1]), wanted)


def _class_axis(product: Node) -> int | None:
    """Which axis of its second operand ends its result, if it multiplies the first one's last by a matrix."""
    if product.type in _FLAGS:
        first, second = map(product.attribute, _FLAGS[product.type])
        return None if first else 0 if second else 1
    operands, result = product.attribute("equation").decode().split("->")
    hidden, _, matrix = operands.partition(",")
    plain = hidden[:-1] == result[:-1] and hidden[-1] != result[-1] and len(matrix) == 2
    plain &= sorted(matrix) == sorted(hidden[-1] + result[-1]) and set(matrix).isdisjoint(hidden[:-1])
    return matrix.index(result[-1]) if plain else None


def _breaks_ties(node: Node, x: Value) -> bool:
    """Before an argmax, Keras moves negative zeros just below positive ones."""
    if node.type != "SelectV2" or node.inputs[2] is not x or node.inputs[0].node.type != "LogicalAnd":
        return False
    test = node.inputs[0].node.inputs[0].node
    tiny = node.inputs[1].constant()
    return bool(
        test.type == "Equal"
        and test.inputs[0] is x
        and test.inputs[1].constant() == 0
        and tiny is not None
        and abs(tiny) < 1e-30
    )


def _as_tokens(flat: tf.Tensor, logits_shape: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.reshape(tf.cast(flat, dtype), logits_shape[:-1])


class Vocabulary:
    """Puts the engine's lookups and loss into a `RowSplit`, in place of the operations that they replace."""

    def __init__(self, step: Step, split: RowSplit, placement: Placement, candidates: set[Value]) -> None:
        """`candidates` are the weights that may be sharded."""
        self._split, self._placement, self._candidates = split, placement, candidates
        self._derivatives: dict[Node, Derivative] = {d.forward: d for d in step.derivatives}
        self._gradients = step.gradients[0] if step.gradients else {}
        self._users: dict[Value, list[Node]] = defaultdict(list)
        for node in (node for node in step.nodes if not node.origin.backward):
            for x in node.inputs:
                self._users[x].append(node)
        self._gathers = [node for node in step.nodes if self._is_lookup(node)]
        losses = (self._loss(node) for node in step.nodes if node.type == CROSS_ENTROPY)
        self.loss = next(filter(None, losses), None)
        self.lookups = [self._lookup(node) for node in self._gathers if self._can_shard(node.inputs[0])]
        self.loss_node = self._replace(self.loss) if self.loss else None
        """It takes the hidden states, and gives each token's loss and likeliest class."""

    @property
    def tables(self) -> set[Value]:
        weights = [self.loss.table, self.loss.bias] if self.loss else []
        return {*(lookup.table for lookup in self.lookups), *filter(None, weights)}

    def dtype(self, table: Value) -> tf.DType:
        """The widest type in which the step reads a table.

        Under mixed precision, Keras looks rows up in float32 and then rounds them. A loss that shares the
        table would run at half its speed in that type.
        """
        rows = [node.outputs[0] for node in self._gathers if self._weight(node.inputs[0]) is table]
        types = [x.dtype for x in rows]
        if self.loss and self.loss.table is table:
            types = [self.loss.path[-1].inputs[0].dtype, *(t for x in rows for t in self._types_used(x))]
        return max(types, key=lambda dtype: dtype.size)

    def _types_used(self, x: Value) -> Iterator[tf.DType]:
        """The type in which each of its users needs a value."""
        for user in self._users[x]:
            if user.type == "Identity":
                yield from self._types_used(user.outputs[0])
            elif user.type not in SHAPE_READERS:
                yield user.outputs[0].dtype if user.type == "Cast" else x.dtype

    def add_gradients(self) -> None:
        """This comes after all substitutions, since one lookup's gradient may depend on any of them."""
        for lookup in self.lookups:
            gather = next(node for node in self._gathers if node.origin is lookup.node.origin)
            derivative = self._derivatives.get(gather)
            if derivative and isinstance(self._gradients.get(lookup.table), Value):
                (upstream,) = derivative.upstream
                assert isinstance(upstream, Value)
                lookup.gradient = self._split.upstream(upstream, PerRow(), gather)

    def _weight(self, x: Value) -> Value | None:
        source = ir.source_of(x, _READING)
        return source if source in self._candidates else None

    def _has_rows_ahead(self, x: Value) -> bool:
        """Whether the script's process can deal it out before the ranks begin."""
        fact = self._split.facts.fact(x)
        return isinstance(fact, PerRow) and fact.axis == 0 and x not in self._placement.from_weights

    def _learning_users(self, x: Value) -> list[Node]:
        """The nodes through which a gradient comes back to `x`, besides those that only read or cast it."""
        users = [node for node in self._users[x] if node in self._derivatives]
        through = [self._learning_users(n.outputs[0]) if n.type in _READING else [n] for n in users]
        return [node for nodes in through for node in nodes]

    def _is_lookup(self, node: Node) -> bool:
        if node.type != "GatherV2" or node.origin.backward or not (table := self._weight(node.inputs[0])):
            return False
        by_rows = node.inputs[2].constant() == 0 and node.attribute("batch_dims") == 0
        dense = not any(isinstance(d, Slices) for d in getattr(self._derivatives.get(node), "upstream", ()))
        large = table.shape.rank == 2 and table.shape[0] >= LARGE_TABLE
        return by_rows and dense and large and self._has_rows_ahead(node.inputs[1])

    def _can_shard(self, x: Value) -> bool:
        """Whether a gathered table learns only from lookups, and perhaps from a loss that is tied to it."""
        table, loss = ir.source_of(x, _READING), self.loss
        if loss and loss.table is table:
            return not loss.transposed
        return set(self._learning_users(table)).issubset(self._gathers)

    def _projection(self, product: Node) -> tuple[Value, bool] | None:
        """The first two fields of a `ShardedLoss`."""
        if (axis := _class_axis(product)) is None:
            return None
        reader = ir.source_of(product.inputs[1], _READING).node
        if reader.type == "Transpose":
            swaps = np.array_equal(reader.inputs[1].constant(), [1, 0])  # type: ignore[arg-type]
            if not swaps or self._learning_users(reader.outputs[0]) not in ([], [product]):
                return None
            axis, table = 1 - axis, self._weight(reader.inputs[0])
        else:
            reader, table = product, self._weight(product.inputs[1])
        if not table or table.shape.rank != 2 or table.shape[axis] < LARGE_TABLE:
            return None
        others = set(self._learning_users(table)) - {reader}
        return (table, axis == 1) if others.issubset(() if axis else self._gathers) else None

    def _lookup(self, gather: Node) -> ShardedLookup:
        node = ir.add_node("Lookup", [], gather.outputs, origin=gather.origin)
        self._split.locals[gather.outputs[0]] = node.outputs[0]
        return ShardedLookup(ir.source_of(gather.inputs[0], _READING), gather.inputs[1], node)

    def _last_size(self, reshape: Node) -> float | None:
        sizes = self._split.facts.fact(reshape.inputs[1])
        return sizes.factor[-1] if isinstance(sizes, Sizes) else reshape.outputs[0].shape[-1]

    def _loss(self, entropy: Node) -> ShardedLoss | None:
        path = [entropy]
        while path[-1].type not in _PRODUCTS:
            path.append(path[-1].inputs[0].node)
            if path[-1].type not in (*_READING, *_BIASES, "Reshape", *_PRODUCTS):
                return None
        product, targets = path[-1], entropy.inputs[1]
        if not (projection := self._projection(product)):
            return None
        hidden, classes = product.inputs[0], product.outputs[0].shape[-1]
        additions = [node for node in path if node.type in _BIASES]
        bias = self._weight(additions[0].inputs[1]) if len(additions) == 1 else None
        if additions and not (
            bias and bias.shape == [classes] and self._learning_users(bias) in ([], additions)
        ):
            return None
        alone = all(set(self._learning_users(node.outputs[0])).issubset(path) for node in path[1:])
        reshapes = [node for node in path if node.type == "Reshape"]
        plain = all(
            node in self._split.facts.operands and self._last_size(node) == classes for node in reshapes
        )
        fact = self._split.facts.fact(hidden)
        rows = isinstance(fact, PerRow) and fact.axis == 0 and self._has_rows_ahead(targets)
        if not (alone and plain and rows):
            return None
        scales = self._derivatives[entropy].upstream[0] if entropy in self._derivatives else None
        if isinstance(scales, Slices) or scales in self._placement.from_weights:
            return None
        return ShardedLoss(*projection, bias, targets, scales, path)

    def _replace(self, loss: ShardedLoss) -> Node:
        split, path = self._split, loss.path
        entropy, product, classes = path[0], path[-1], path[-1].outputs[0].shape[-1]
        hidden, order = split.local(product.inputs[0]), product.origin.order
        specs = [tf.TensorSpec([None]), tf.TensorSpec([None], tf.int64)]
        losses, guesses = ir.add_node("Loss", [hidden], specs, origin=product.origin).outputs
        split.locals[entropy.outputs[0]] = ir.apply(tf.cast, losses, dtype=entropy.outputs[0].dtype)
        if product in self._derivatives and isinstance(d := self._derivatives[product].results[0], Value):
            gradient = ir.add_node("LossGradient", [losses], [hidden], origin=Origin(order, backward=True))
            split.locals[d] = ir.apply(tf.identity, *gradient.outputs)  # One block takes it for all.
        # Metrics may ask for the likeliest class and for shapes. Any other use needs the table itself.
        pending = [(product.outputs[0], ir.apply(_logits_shape, hidden, classes=classes), not loss.bias)]
        while pending:
            x, shape, complete = pending.pop()
            for user in (user for user in self._users[x] if user.outputs):
                result = user.outputs[0]
                if user.type in _READING or (complete and (user.type == "Softmax" or _breaks_ties(user, x))):
                    pending.append((result, shape, complete))
                elif user in path and user.type in _BIASES:
                    pending.append((result, shape, True))
                elif user in path and user.type == "Reshape":
                    wanted = split.form(user.inputs[1], split.facts.operands[user][1])
                    pending.append((result, ir.apply(_reshaped_shape, shape, wanted), complete))
                elif user.type == "Shape":
                    split.locals[result] = ir.apply(tf.cast, shape, dtype=result.dtype)
                elif (
                    user.type == "ArgMax"
                    and complete
                    and user.inputs[1].constant() in (-1, shape.shape[0] - 1)
                ):
                    split.locals[result] = ir.apply(_as_tokens, guesses, shape, dtype=result.dtype)
        return losses.node
