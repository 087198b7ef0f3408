"""Rules for the operations that only move a tensor's entries."""

import math
from dataclasses import replace

import numpy as np
import tensorflow as tf

from mgpu.script.batch_axis.facts import Fact, Node, NoRule, PerRow, is_fixed, require
from mgpu.script.batch_axis.rules import rule, shaped


def _inserted(rows: PerRow, axis: int) -> PerRow:
    return replace(rows, axis=rows.axis + 1) if axis <= rows.axis else rows


def _removed(rows: PerRow, axes: list[int]) -> PerRow:
    require(rows.axis not in axes)
    return replace(rows, axis=rows.axis - sum(axis < rows.axis for axis in axes))


def _common(node: Node) -> PerRow:
    parts = [node.rows(i) for i in range(node.op.get_attr("N"))]
    require(len({part.axis for part in parts}) == 1)
    return parts[0]


@rule("ConcatV2")
def _concatenation(node: Node) -> Fact:
    require((rows := _common(node)).axis not in node.axes(-1, node.output_rank))
    return rows


@rule("Pack")
def _stack(node: Node) -> Fact:
    return _inserted(_common(node), node.op.get_attr("axis") % node.output_rank)


@rule("Unpack")
def _unstack(node: Node) -> Fact:
    return _removed(node.rows(0), [node.op.get_attr("axis") % node.rank(0)])


@rule("ExpandDims")
def _new_axis(node: Node) -> Fact:
    return _inserted(node.only_rows(0), *node.axes(1, node.rank(0) + 1))


@rule("OneHot")
def _one_hot(node: Node) -> Fact:
    return _inserted(node.only_rows(0), node.op.get_attr("axis") % (node.rank(0) + 1))


@rule("Squeeze")
def _squeeze(node: Node) -> Fact:
    require(axes := node.op.get_attr("squeeze_dims"))  # Otherwise a part of one row would lose that axis.
    return _removed(node.rows(0), [axis % node.rank(0) for axis in axes])


@rule("Transpose")
def _transpose(node: Node) -> Fact:
    return replace(rows := node.only_rows(0), axis=node.axes(1, node.rank(0)).index(rows.axis))


@rule("Reshape")
def _reshape(node: Node) -> Fact:
    """The rows stay whole if as many entries come before their axis as did, and none is cut in two."""
    axis, before, wanted = node.rows(0).axis, node.shape(0).factor, node.sizes(1)
    after = wanted.factor.copy()
    if (free := np.flatnonzero(after == -1)).size:
        after[free] = before.prod() / np.delete(after, free).prod()
    if is_fixed(wanted):
        require(free.size and np.nanprod(before[axis:]) % after[free[0] + 1 :].prod() == 0)
        rows = PerRow(int(free[0]), float(after[free[0]]))
    else:
        rows = shaped(wanted)
    require(before[:axis].prod() == after[: rows.axis].prod())
    return rows


def _reaches_last_row(node: Node, bound: int, entry: int) -> bool:
    sizes = node.sizes(bound)
    return sizes.power[entry] == 1 and sizes.factor[entry] == node.rows(0).each


@rule("StridedSlice")
def _strided_slice(node: Node) -> Fact:
    rows, parts = node.rows(0), node.slices()
    begin, end, strides = (node.sizes(i) for i in (1, 2, 3))
    spanned = node.rank(0) - sum(part is not None and part is not ... for part in parts)
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * spanned
    place = [i for i, part in enumerate(parts) if part is not None][rows.axis]
    if not isinstance(own := parts[place], slice):
        raise NoRule
    require(own.start is None or begin.factor[own.start] == 0)
    require(own.stop is None or _reaches_last_row(node, 2, own.stop))
    require(own.step is None or strides.factor[own.step] == 1)
    require(is_fixed(begin) and is_fixed(strides) and set(np.flatnonzero(end.power)) <= {own.stop})
    return replace(rows, axis=sum(not isinstance(part, int) for part in parts[:place]))


@rule("Slice")
def _slice(node: Node) -> Fact:
    rows, begin, size = node.rows(0), node.sizes(1), node.sizes(2)
    require(is_fixed(begin) and begin.factor[rows.axis] == 0 and not np.delete(size.power, rows.axis).any())
    require(size.factor[rows.axis] == -1 or _reaches_last_row(node, 2, rows.axis))
    return rows


@rule("Pad PadV2 MirrorPad")
def _pad(node: Node) -> Fact:
    rows, amounts = node.only_rows(0), tf.get_static_value(node.op.inputs[1], partial=True)
    require(amounts is not None and np.all(amounts[rows.axis] == 0))
    return rows


@rule("Tile")
def _tile(node: Node) -> Fact:
    multiples = node.sizes(1)
    if is_fixed(node.facts[0]):
        require(node.op.inputs[0].shape[(rows := shaped(multiples)).axis] == 1)
        return rows
    require(multiples.factor[node.only_rows(0).axis] == 1)
    return node.rows(0)


@rule("BroadcastTo")
def _broadcast_to(node: Node) -> Fact:
    wanted = node.sizes(1)
    rows = shaped(wanted)
    axis = rows.axis - (wanted.factor.size - node.rank(0))
    if is_fixed(node.facts[0]):
        require(axis < 0 or node.op.inputs[0].shape[axis] == 1)
    else:
        require(node.rows(0).axis == axis)
    return rows


@rule("GatherV2 ResourceGather")
def _gather(node: Node) -> Fact:
    shared = node.op.get_attr("batch_dims")
    require(shared >= 0)
    axis = node.axes(2, node.rank(0))[0] if node.op.type == "GatherV2" else shared
    if is_fixed(node.facts[0]):
        require((ids := node.rows(1)).axis >= shared)
        return replace(ids, axis=axis + ids.axis - shared)
    rows = node.rows(0)
    if rows.axis < shared:
        require(node.rows(1).axis == rows.axis)
        return rows
    require(is_fixed(node.facts[1]) and rows.axis != axis)
    return rows if rows.axis < axis else replace(rows, axis=rows.axis + node.rank(1) - shared - 1)


@rule("TensorListFromTensor TensorListStack")
def _list(node: Node) -> Fact:
    """A list of tensors has the fact of their stack."""
    require(node.rows(0).axis > 0)
    return node.rows(0)


@rule("TensorListGetItem")
def _list_item(node: Node) -> Fact:
    require(is_fixed(node.facts[1]))
    return _removed(node.rows(0), [0])


@rule("TensorListSetItem")
def _list_with_item(node: Node) -> Fact:
    rows, before = _inserted(node.rows(2), 0), node.facts[0]
    require(is_fixed(node.facts[1]) and (is_fixed(before) or before == rows) and math.isfinite(rows.each))
    return rows
