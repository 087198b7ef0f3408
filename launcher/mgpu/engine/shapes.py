"""Handing a shape from one XLA program to the next without its passing through the device.

XLA returns a shape in device memory, and the next program needs it on the host in order to compile. Reading
it back would make the host wait. An empty tensor that has the shape tells the same, and takes no memory.

Each function takes `traced`, the tensor in the block's own graph, and leaves alone whatever is not a shape.
"""

import tensorflow as tf

from mgpu.engine.subgraphs import SHAPE_OPERATIONS


def _is_shape(traced: tf.Tensor) -> bool:
    return traced.op.type in SHAPE_OPERATIONS and traced.shape.is_fully_defined()


def carrier_spec(traced: tf.Tensor) -> tf.TensorSpec:
    if not _is_shape(traced):
        return tf.TensorSpec(traced.shape, traced.dtype)
    return tf.TensorSpec([0] + [None] * traced.shape.num_elements(), tf.float32)


def shape_carrier(traced: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.zeros(tf.concat([[0], tf.reshape(value, [-1])], 0)) if _is_shape(traced) else value


def carried_shape(traced: tf.Tensor, carrier: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.shape(carrier, traced.dtype)[1:], traced.shape) if _is_shape(traced) else carrier
