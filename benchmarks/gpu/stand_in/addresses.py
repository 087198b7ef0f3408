"""Takes the place of `mgpu.comm.addresses`, for the tensors of the stand-in for TensorFlow."""

from tensorflow import Tensor


def address(tensor: Tensor) -> int:
    return tensor.array.data.ptr


def on_gpu(tensor: Tensor) -> bool:
    return True
