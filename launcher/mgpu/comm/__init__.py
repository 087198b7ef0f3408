"""Moving tensors and control messages between ranks."""

ALIGNMENT = 256
"""Views into a buffer start at multiples of this many elements. TensorFlow copies a slice that is not
aligned, and turns a captured tensor of up to 128 elements into a constant."""


class TransportOutOfMemory(Exception):
    """NCCL found too little of the GPU's memory left outside TensorFlow's allocator."""
