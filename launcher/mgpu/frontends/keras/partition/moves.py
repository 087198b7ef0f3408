"""Rules for the operations that only move a tensor's entries."""

import math
from dataclasses import replace

import numpy as np

from mgpu.frontends.keras.partition.facts import (
    Fact,
    NoRule,
    Opaque,
    Operands,
    PerRow,
    Whole,
    is_whole,
    require,
)
from mgpu.frontends.keras.partition.rules import rule, shaped


def _inserted(rows: PerRow, axis: int) -> PerRow:
    return replace(rows, axis=rows.axis + 1) if axis <= rows.axis else rows


def _removed(rows: PerRow, axes: list[int]) -> PerRow:
    require(rows.axis not in axes)
    return replace(rows, axis=rows.axis - sum(axis < rows.axis for axis in axes))


def _common(op: Operands) -> PerRow:
    parts = [op.rows(i) for i in range(op.attribute("N"))]
    require(len({part.axis for part in parts}) == 1)
    return parts[0]


@rule("ConcatV2")
def _concatenation(op: Operands) -> Fact:
    require((rows := _common(op)).axis not in op.axes(-1, op.output_rank))
    return rows


@rule("Pack")
def _stack(op: Operands) -> Fact:
    return _inserted(_common(op), op.attribute("axis") % op.output_rank)


@rule("Unpack")
def _unstack(op: Operands) -> Fact:
    return _removed(op.rows(0), [op.attribute("axis") % op.rank(0)])


@rule("ExpandDims")
def _new_axis(op: Operands) -> Fact:
    return _inserted(op.only_rows(0), *op.axes(1, op.rank(0) + 1))


@rule("OneHot")
def _one_hot(op: Operands) -> Fact:
    return _inserted(op.only_rows(0), op.attribute("axis") % (op.rank(0) + 1))


@rule("Squeeze")
def _squeeze(op: Operands) -> Fact:
    require(axes := op.attribute("squeeze_dims"))  # Otherwise a part of one row would lose that axis.
    return _removed(op.rows(0), [axis % op.rank(0) for axis in axes])


@rule("Transpose")
def _transpose(op: Operands) -> Fact:
    return replace(rows := op.only_rows(0), axis=op.axes(1, op.rank(0)).index(rows.axis))


@rule("Reshape")
def _reshape(op: Operands) -> Fact:
    """The rows stay whole if as many entries come before their axis as did, and none is cut in two."""
    axis, before, wanted = op.rows(0).axis, op.shape(0).factor, op.sizes(1)
    after = wanted.factor.copy()
    if (free := np.flatnonzero(after == -1)).size:
        after[free] = before.prod() / np.delete(after, free).prod()
    if is_whole(wanted):
        require(free.size and np.nanprod(before[axis:]) % after[free[0] + 1 :].prod() == 0)
        rows = PerRow(int(free[0]), float(after[free[0]]))
    else:
        rows = shaped(wanted)
    require(before[:axis].prod() == after[: rows.axis].prod())
    return rows


def _reaches_last_row(op: Operands, bound: int, entry: int) -> bool:
    sizes = op.sizes(bound)
    return sizes.power[entry] == 1 and sizes.factor[entry] == op.rows(0).each


@rule("StridedSlice")
def _strided_slice(op: Operands) -> Fact:
    rows, parts = op.rows(0), op.slices()
    begin, end, strides = (op.sizes(i) for i in (1, 2, 3))
    spanned = op.rank(0) - sum(part is not None and part is not ... for part in parts)
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * spanned
    place = [i for i, part in enumerate(parts) if part is not None][rows.axis]
    if not isinstance(own := parts[place], slice):
        raise NoRule
    require(own.start is None or begin.factor[own.start] == 0)
    require(own.stop is None or _reaches_last_row(op, 2, own.stop))
    require(own.step is None or strides.factor[own.step] == 1)
    require(is_whole(begin) and is_whole(strides) and set(np.flatnonzero(end.power)) <= {own.stop})
    return replace(rows, axis=sum(not isinstance(part, int) for part in parts[:place]))


@rule("Slice")
def _slice(op: Operands) -> Fact:
    rows, begin, size = op.rows(0), op.sizes(1), op.sizes(2)
    require(is_whole(begin) and begin.factor[rows.axis] == 0 and not np.delete(size.power, rows.axis).any())
    require(size.factor[rows.axis] == -1 or _reaches_last_row(op, 2, rows.axis))
    return rows


@rule("Pad PadV2 MirrorPad")
def _pad(op: Operands) -> Fact:
    rows, amounts = op.only_rows(0), op.node.inputs[1].constant(partial=True)
    require(amounts is not None and np.all(amounts[rows.axis] == 0))
    return rows


@rule("Tile")
def _tile(op: Operands) -> Fact:
    multiples = op.sizes(1)
    if is_whole(op.facts[0]):
        require(op.node.inputs[0].shape[(rows := shaped(multiples)).axis] == 1)
        return rows
    require(multiples.factor[op.only_rows(0).axis] == 1)
    return op.rows(0)


@rule("BroadcastTo")
def _broadcast_to(op: Operands) -> Fact:
    wanted = op.sizes(1)
    rows = shaped(wanted)
    axis = rows.axis - (wanted.factor.size - op.rank(0))
    if is_whole(op.facts[0]):
        require(axis < 0 or op.node.inputs[0].shape[axis] == 1)
    else:
        require(op.rows(0).axis == axis)
    return rows


@rule("GatherV2 ResourceGather")
def _gather(op: Operands) -> Fact:
    shared = op.attribute("batch_dims")
    require(shared >= 0)
    axis = op.axes(2, op.rank(0))[0] if op.node.type == "GatherV2" else shared
    if is_whole(op.facts[0]):
        require((ids := op.rows(1)).axis >= shared)
        return replace(ids, axis=axis + ids.axis - shared)
    rows = op.rows(0)
    if rows.axis < shared:
        require(op.rows(1).axis == rows.axis)
        return rows
    require(is_whole(op.facts[1]) and rows.axis != axis)
    return rows if rows.axis < axis else replace(rows, axis=rows.axis + op.rank(1) - shared - 1)


@rule("TensorListFromTensor TensorListStack")
def _list(op: Operands) -> Fact:
    """A list of tensors has the fact of their stack."""
    require(op.rows(0).axis > 0)
    return op.rows(0)


@rule("TensorListLength")
def _list_length(op: Operands) -> Fact:
    return Whole()


@rule("TensorListGetItem")
def _list_item(op: Operands) -> Fact:
    require(is_whole(op.facts[1]))
    return _removed(op.rows(0), [0])


@rule("TensorListSetItem")
def _list_with_item(op: Operands) -> Fact:
    rows, before = _inserted(op.rows(2), 0), op.facts[0]
    require(is_whole(op.facts[1]) and (is_whole(before) or before in (rows, Opaque())))
    require(math.isfinite(rows.each))
    return rows
