"""For each kind of operation: where the rows of its inputs end up in its outputs."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mgpu.script.batch_axis.facts import Fact, Node, NoRule, PerRow, RowSum, Sizes, is_fixed, require

Rule = Callable[[Node], Fact]
RULES: dict[str, Rule] = {}


def rule(kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds.split(), function))
        return function

    return register


def broadcast(node: Node, inputs: range, rank: int) -> PerRow:
    """Inputs with rows must have them at one place from the end, and the others must not vary there."""
    rows = [
        replace(node.rows(i), axis=node.rows(i).axis - node.rank(i))
        for i in inputs
        if not is_fixed(node.facts[i])
    ]
    require(len({x.axis for x in rows}) == 1)
    place = rows[0].axis
    for i in inputs:
        if is_fixed(node.facts[i]):
            require(node.rank(i) < -place or node.op.inputs[i].shape[place] == 1)
    return replace(rows[0], axis=rank + place)


@rule("""Abs Acos Acosh Add AddN AddV2 Angle AsString Asin Asinh Atan Atan2 Atanh BiasAdd Bitcast BitwiseAnd
    BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj Cos Cosh
    Digamma Div DivNoNan Elu EnsureShape Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Imag Inv Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log
    Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Neg NotEqual OnesLike Pow
    PreventGradient Real RealDiv Reciprocal Relu Relu6 RightShift Rint Round Rsqrt Select SelectV2 Selu
    Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square SquaredDifference StaticRegexReplace
    StopGradient StringJoin StringLower StringToHashBucketFast StringToHashBucketStrong StringToNumber Sub
    Tan Tanh TruncateDiv Xdivy Xlog1py Xlogy ZerosLike""")
def _elementwise(node: Node) -> Fact:
    if node.op.type == "BiasAdd":  # The bias lies along the channels, which need not be last.
        require(node.only_rows(0).axis < node.rank(0) - 1)
        return node.rows(0)
    if len(node.facts) == 1:
        return node.rows(0)
    if node.op.type == "Select":  # It would broadcast a vector along the first axis.
        require(node.rank(0) in (0, node.output_rank))
    return broadcast(node, range(len(node.facts)), node.output_rank)


@rule("LookupTableFindV2")
def _table_lookup(node: Node) -> Fact:
    return node.only_rows(1)


@rule("""AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D Conv Conv2D Conv3D DepthToSpace
    DepthwiseConv2dNative ExtractImagePatches HSVToRGB LRN MaxPool MaxPool3D RGBToHSV ResizeArea
    ResizeBicubic ResizeBilinear ResizeNearestNeighbor SpaceToDepth""")
def _on_images(node: Node) -> Fact:
    require(node.only_rows(0).axis == 0 and (node.rank(0) > 3 or node.op.type == "Conv"))
    return node.rows(0)


@rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(node: Node) -> Fact:
    require(is_fixed(node.facts[1]) and node.rows(2).axis == 0 and shaped(node.sizes(0)).axis == 0)
    return node.rows(2)


@rule("SpaceToBatchND BatchToSpaceND")
def _dilation(node: Node) -> Fact:
    """A dilated convolution lies between these two, which spread each row's parts and collect them."""
    rows, spreads = node.only_rows(0), node.op.type == "SpaceToBatchND"
    require(rows.axis == 0 and (rows.each == 1 if spreads else math.isnan(rows.each)))
    return PerRow(0, math.nan if spreads else 1)


@rule("""SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits InTopKV2
    ImageProjectiveTransformV3 ReverseSequence""")
def _on_pairs(node: Node) -> Fact:
    require(node.rows(0).axis == node.rows(1).axis == 0 and all(map(is_fixed, node.facts[2:])))
    require(node.op.type != "ReverseSequence" or node.op.get_attr("batch_dim") == 0)
    return node.rows(0)


@rule("Softmax LogSoftmax TopKV2 FFT IFFT RFFT IRFFT")
def _along_last_axis(node: Node) -> Fact:
    require(node.only_rows(0).axis < node.rank(0) - 1)
    return node.rows(0)


@rule("MatrixBandPart FFT2D IFFT2D RFFT2D IRFFT2D MatrixInverse Cholesky")
def _on_matrices(node: Node) -> Fact:
    require(node.only_rows(0).axis < node.rank(0) - 2)
    return node.rows(0)


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll SplitV")
def _along_given_axes(node: Node) -> Fact:
    require(node.only_rows(0).axis not in node.axes(len(node.facts) - 1, node.rank(0)))
    return node.rows(0)


@rule("Split")
def _split(node: Node) -> Fact:
    require(node.only_rows(1).axis not in node.axes(0, node.rank(1)))
    return node.rows(1)


@rule("Sum Mean Max Min Prod All Any ArgMax ArgMin EuclideanNorm")
def _reduction(node: Node) -> Fact:
    rows, axes = node.only_rows(0), node.axes(1, node.rank(0))
    if rows.axis in axes:
        if node.op.type == "Sum":
            return RowSum(0)
        require(node.op.type == "Mean" and node.op.outputs[0].dtype.is_floating)
        return RowSum(-1)
    keeps = not node.op.type.startswith("Arg") and node.op.get_attr("keep_dims")
    return rows if keeps else replace(rows, axis=rows.axis - sum(axis < rows.axis for axis in axes))


@rule("UnsortedSegmentSum ScatterNd")
def _sum_by_segment(node: Node) -> Fact:
    require(node.rows(0).axis == node.rows(1).axis and is_fixed(node.facts[2]))
    return RowSum(0)


def _product(node: Node, operands: list[str], result: str) -> Fact:
    """Axes are named by letters, as for `einsum`."""
    letters = {operands[i][node.rows(i).axis] for i, fact in enumerate(node.facts) if not is_fixed(fact)}
    require(len(letters) == 1)
    letter = letters.pop()
    for fact, names, x in zip(node.facts, operands, node.op.inputs, strict=True):
        require(names.count(letter) <= 1)
        require(not is_fixed(fact) or letter not in names or x.shape[names.index(letter)] == 1)
    rows = next(fact for fact in node.facts if isinstance(fact, PerRow))
    return replace(rows, axis=result.index(letter)) if letter in result else RowSum(0)


def _unnamed(count: int) -> str:
    """Letters for this many leading axes, which line up from the right."""
    return "".join(chr(ord("0") + i) for i in reversed(range(count)))


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(node: Node) -> Fact:
    flags = ("transpose_a", "transpose_b") if node.op.type == "MatMul" else ("adj_x", "adj_y")
    last = [
        pair[::-1] if node.op.get_attr(flag) else pair for pair, flag in zip(("ij", "jk"), flags, strict=True)
    ]
    operands = [_unnamed(node.rank(i) - 2) + last[i] for i in (0, 1)]
    return _product(node, operands, _unnamed(node.output_rank - 2) + "ik")


@rule("Einsum")
def _einsum(node: Node) -> Fact:
    def spelt(names: str, rank: int) -> str:
        return names.replace("...", _unnamed(rank - len(names.replace("...", ""))))

    given, result = node.op.get_attr("equation").decode().split("->")
    operands = [spelt(names, node.rank(i)) for i, names in enumerate(given.split(","))]
    return _product(node, operands, spelt(result, node.output_rank))


def shaped(sizes: Sizes) -> PerRow:
    """The rows of a tensor of this shape."""
    if sizes.power.ndim != 1 or np.abs(sizes.power).sum() != 1 or sizes.power.max() != 1:
        raise NoRule
    axis = int(sizes.power.argmax())
    return PerRow(axis, float(sizes.factor[axis]))


@rule("""Fill RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal StatelessRandomUniformV2
    StatelessRandomUniformIntV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2""")
def _filled(node: Node) -> Fact:
    require(all(map(is_fixed, node.facts[1:])))
    return shaped(node.sizes(0))
