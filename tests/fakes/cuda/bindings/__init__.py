"""A stand-in for the little of CUDA's driver that the NCCL transport uses, on a machine without a GPU."""

from types import SimpleNamespace


def _succeed(*arguments):
    return "success", 1


driver = SimpleNamespace(
    CUresult=SimpleNamespace(CUDA_SUCCESS="success", CUDA_ERROR_NOT_READY="not ready"),
    CUstream_flags=SimpleNamespace(CU_STREAM_NON_BLOCKING=1),
    CUevent_flags=SimpleNamespace(CU_EVENT_DISABLE_TIMING=2),
    cuDriverGetVersion=lambda: ("success", 13000),
    cuInit=_succeed,
    cuDeviceGet=_succeed,
    cuDevicePrimaryCtxRetain=_succeed,
    cuCtxSetCurrent=_succeed,
    cuCtxRecordEvent=_succeed,
    cuCtxWaitEvent=_succeed,
    cuStreamCreate=_succeed,
    cuStreamWaitEvent=_succeed,
    cuEventCreate=_succeed,
    cuEventRecord=_succeed,
    cuEventQuery=_succeed,
)
