"""Where a tensor lies in memory, found without waiting for its device.

On a GPU, TensorFlow's own way to an address is `to_dlpack`, which waits for all queued work while it holds
Python's lock. A kernel is told the addresses of its inputs at once. So this module registers one, through
the C interface that TensorFlow keeps for plug-ins.
"""

import ctypes
import functools
import threading
from ctypes import byref, c_int, c_void_p
from pathlib import Path
from typing import Any

import tensorflow as tf

from mgpu.compat.tensorflow import run_op

_OP = b"MgpuAddress"
_REMEMBERED = "_mgpu_address"

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address(tensor: tf.Tensor) -> int:
    """Where the tensor starts, on its device. It stays there for as long as this object lives."""
    found = getattr(tensor, _REMEMBERED, None)
    if found is None:
        found = _kernel().address(tensor) if on_gpu(tensor) else _host_address(tensor)
        setattr(tensor, _REMEMBERED, found)
    return found


def on_gpu(tensor: tf.Tensor) -> bool:
    return ":GPU:" in tensor.backing_device


def _host_address(tensor: tf.Tensor) -> int:
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    # The data pointer is the first member of DLManagedTensor.
    return c_void_p.from_address(_capsule_pointer(capsule, b"dltensor")).value or 0


class _Kernel:
    """The GPU's kernel for an op that has one input and no output, and notes the input's address."""

    def __init__(self) -> None:
        self._lock, self._seen = threading.Lock(), list[int]()
        library = Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")
        self._c: Any = ctypes.PyDLL(str(library))
        for name in ("NewStatus", "NewOpDefinitionBuilder", "NewKernelBuilder", "TensorData"):
            getattr(self._c, f"TF_{name}").restype = c_void_p
        self._status = c_void_p(self._c.TF_NewStatus())
        self._callback = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(self._compute)
        self._register()

    def _register(self) -> None:
        op = c_void_p(self._c.TF_NewOpDefinitionBuilder(_OP))
        self._c.TF_OpDefinitionBuilderAddAttr(op, b"T: type")
        self._c.TF_OpDefinitionBuilderAddInput(op, b"tensor: T")
        self._c.TF_OpDefinitionBuilderSetIsStateful(op, True)
        self._c.TF_RegisterOpDefinition(op, self._status)
        kernel = c_void_p(self._c.TF_NewKernelBuilder(_OP, b"GPU", None, self._callback, None))
        self._c.TF_RegisterKernelBuilder(_OP, kernel, self._status)

    def _compute(self, state: int | None, call: int) -> None:
        tensor = c_void_p()
        self._c.TF_GetInput(c_void_p(call), c_int(0), byref(tensor), self._status)
        self._seen.append(self._c.TF_TensorData(tensor) or 0)
        self._c.TF_DeleteTensor(tensor)

    def address(self, tensor: tf.Tensor) -> int:
        attributes = ("T", tensor.dtype.as_datatype_enum)
        with self._lock:
            run_op(_OP, [tensor], attributes)
            return self._seen.pop()


_kernel = functools.cache(_Kernel)
