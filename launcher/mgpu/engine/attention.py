"""Finding attention's scores in a traced graph, so that the backward pass can compute them again.

They are the only activations that grow with the square of a sequence's length.
"""

import tensorflow as tf

from mgpu.engine.subgraphs import EXTERNAL, SHAPE_OPERATIONS, Tensors, descendants
from mgpu.layers.tracing import ancestors

_PRODUCTS = ("Einsum", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
_COSTLY = ("MatMul", "Conv", "Depthwise", "While", "StatelessWhile", "If", "StatelessIf", EXTERNAL)
"""The beginnings of the names of operations that are not worth repeating, or must run once."""


def score_operations(inputs: Tensors, outputs: Tensors) -> set[tf.Operation]:
    """The operations from a product of two activations, through a softmax, up to the next such product.

    Those of the masks and the dropout in between are among them.
    """
    given = {x.op for x in inputs}
    forward = ancestors(outputs, given)
    if not any(op.type == "Softmax" for op in forward):
        return set()
    varying = descendants(inputs[0].graph, given, SHAPE_OPERATIONS)
    mixing = {op for op in forward if op.type in _PRODUCTS and all(x.op in varying for x in op.inputs)}
    costly = {
        op for op in forward if op.type in (*_PRODUCTS, *SHAPE_OPERATIONS) or op.type.startswith(_COSTLY)
    }
    found: set[tf.Operation] = set()
    for operand in (x for product in mixing for x in product.inputs):
        between = ancestors([operand], given | costly)
        if any(op.type == "Softmax" for op in between):
            found |= between | mixing.intersection(x.op for op in between for x in op.inputs)
    return found
