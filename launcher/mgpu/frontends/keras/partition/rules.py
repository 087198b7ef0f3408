"""For each kind of operation: where the rows of its inputs end up in its outputs."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mgpu.frontends.keras.partition.facts import (
    Fact,
    NoRule,
    Operands,
    Partial,
    PerRow,
    Sizes,
    is_whole,
    require,
)

Rule = Callable[[Operands], Fact]
RULES: dict[str, Rule] = {}


def rule(kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds.split(), function))
        return function

    return register


def broadcast(op: Operands, inputs: range, rank: int) -> PerRow:
    """Inputs with rows must have them at one place from the end, and the others must not vary there."""
    rows = [
        replace(op.rows(i), axis=op.rows(i).axis - op.rank(i)) for i in inputs if not is_whole(op.facts[i])
    ]
    require(len({x.axis for x in rows}) == 1)
    place = rows[0].axis
    for i in inputs:
        if is_whole(op.facts[i]):
            require(op.rank(i) < -place or op.node.inputs[i].shape[place] == 1)
    return replace(rows[0], axis=rank + place)


ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BiasAdd Bitcast BitwiseAnd BitwiseOr
    BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma
    Div DivNoNan Elu EluGrad EnsureShape Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor
    FloorDiv FloorMod Greater GreaterEqual Identity Imag Inv Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Ndtri Neg NotEqual OnesLike Pow PreventGradient Real RealDiv Reciprocal
    ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad Select SelectV2
    Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Snapshot Softplus SoftplusGrad Softsign Sqrt
    SqrtGrad Square SquaredDifference StopGradient Sub Tan Tanh TanhGrad TruncateDiv Xdivy Xlog1py Xlogy
    ZerosLike""".split()  # noqa: SIM905
)


@rule(" ".join(ELEMENTWISE))
def _elementwise(op: Operands) -> Fact:
    if op.node.type == "BiasAdd":  # The bias lies along the channels, which need not be last.
        require(op.only_rows(0).axis < op.rank(0) - 1)
        return op.rows(0)
    if len(op.facts) == 1:
        return op.rows(0)
    if op.node.type == "Select":  # It would broadcast a vector along the first axis.
        require(op.rank(0) in (0, op.output_rank))
    return broadcast(op, range(len(op.facts)), op.output_rank)


@rule("""AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D Conv Conv2D Conv3D DepthToSpace
    DepthwiseConv2dNative ExtractImagePatches HSVToRGB LRN MaxPool MaxPool3D RGBToHSV ResizeArea
    ResizeBicubic ResizeBilinear ResizeNearestNeighbor SpaceToDepth""")
def _on_images(op: Operands) -> Fact:
    require(op.only_rows(0).axis == 0 and (op.rank(0) > 3 or op.node.type == "Conv"))
    return op.rows(0)


@rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(op: Operands) -> Fact:
    require(is_whole(op.facts[1]) and op.rows(2).axis == 0 and shaped(op.sizes(0)).axis == 0)
    return op.rows(2)


@rule("SpaceToBatchND BatchToSpaceND")
def _dilation(op: Operands) -> Fact:
    """A dilated convolution lies between these two, which spread each row's parts and collect them."""
    rows, spreads = op.only_rows(0), op.node.type == "SpaceToBatchND"
    require(rows.axis == 0 and (rows.each == 1 if spreads else math.isnan(rows.each)))
    return PerRow(0, math.nan if spreads else 1)


@rule("""SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits InTopKV2
    ImageProjectiveTransformV3 ReverseSequence""")
def _on_pairs(op: Operands) -> Fact:
    require(op.rows(0).axis == op.rows(1).axis == 0 and all(map(is_whole, op.facts[2:])))
    require(op.node.type != "ReverseSequence" or op.attribute("batch_dim") == 0)
    return op.rows(0)


@rule("Softmax LogSoftmax TopKV2 FFT IFFT RFFT IRFFT")
def _along_last_axis(op: Operands) -> Fact:
    require(op.only_rows(0).axis < op.rank(0) - 1)
    return op.rows(0)


@rule("MatrixBandPart MatrixDiagPartV3 FFT2D IFFT2D RFFT2D IRFFT2D MatrixInverse Cholesky")
def _on_matrices(op: Operands) -> Fact:
    require(op.only_rows(0).axis < op.rank(0) - 2)
    return op.rows(0)


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll SplitV")
def _along_given_axes(op: Operands) -> Fact:
    require(op.only_rows(0).axis not in op.axes(len(op.facts) - 1, op.rank(0)))
    return op.rows(0)


@rule("Split")
def _split(op: Operands) -> Fact:
    require(op.only_rows(1).axis not in op.axes(0, op.rank(1)))
    return op.rows(1)


@rule("Sum Mean Max Min Prod All Any ArgMax ArgMin EuclideanNorm")
def _reduction(op: Operands) -> Fact:
    rows, axes = op.only_rows(0), op.axes(1, op.rank(0))
    if rows.axis in axes:
        if op.node.type == "Mean":  # Each rank weighs its own by its share of the rows.
            require(op.node.outputs[0].dtype.is_floating)
            return Partial()
        require(op.node.type in ("Sum", "Max", "Min", "All", "Any"))
        return Partial(op.node.type)
    keeps = not op.node.type.startswith("Arg") and op.attribute("keep_dims")
    return rows if keeps else replace(rows, axis=rows.axis - sum(axis < rows.axis for axis in axes))


@rule("L2Loss")
def _sum_of_squares(op: Operands) -> Fact:
    return Partial()


@rule("UnsortedSegmentSum ScatterNd")
def _sum_by_segment(op: Operands) -> Fact:
    require(op.rows(0).axis == op.rows(1).axis and is_whole(op.facts[2]))
    return Partial()


def _product(op: Operands, operands: list[str], result: str) -> Fact:
    """Axes are named by letters, as for `einsum`."""
    letters = {operands[i][op.rows(i).axis] for i, fact in enumerate(op.facts) if not is_whole(fact)}
    require(len(letters) == 1)
    letter = letters.pop()
    for fact, names, x in zip(op.facts, operands, op.node.inputs, strict=True):
        require(names.count(letter) <= 1)
        require(not is_whole(fact) or letter not in names or x.shape[names.index(letter)] == 1)
    rows = next(fact for fact in op.facts if isinstance(fact, PerRow))
    return replace(rows, axis=result.index(letter)) if letter in result else Partial()


def _unnamed(count: int) -> str:
    """Letters for this many leading axes, which line up from the right."""
    return "".join(chr(ord("0") + i) for i in reversed(range(count)))


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(op: Operands) -> Fact:
    flags = ("transpose_a", "transpose_b") if op.node.type == "MatMul" else ("adj_x", "adj_y")
    last = [
        pair[::-1] if op.attribute(flag) else pair for pair, flag in zip(("ij", "jk"), flags, strict=True)
    ]
    operands = [_unnamed(op.rank(i) - 2) + last[i] for i in (0, 1)]
    return _product(op, operands, _unnamed(op.output_rank - 2) + "ik")


@rule("Einsum")
def _einsum(op: Operands) -> Fact:
    def spelt(names: str, rank: int) -> str:
        return names.replace("...", _unnamed(rank - len(names.replace("...", ""))))

    given, result = op.attribute("equation").decode().split("->")
    operands = [spelt(names, op.rank(i)) for i, names in enumerate(given.split(","))]
    return _product(op, operands, spelt(result, op.output_rank))


def shaped(sizes: Sizes) -> PerRow:
    """The rows of a tensor of this shape."""
    if sizes.power.ndim != 1 or np.abs(sizes.power).sum() != 1 or sizes.power.max() != 1:
        raise NoRule
    axis = int(sizes.power.argmax())
    return PerRow(axis, float(sizes.factor[axis]))


@rule("""Fill RandomUniformInt TruncatedNormal StatelessRandomUniformV2
    StatelessRandomUniformIntV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2""")
def _filled(op: Operands) -> Fact:
    require(all(map(is_whole, op.facts[1:])))
    return shaped(op.sizes(0))
