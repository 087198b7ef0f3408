"""The CUDA stream that NCCL runs on, and the events that order it against TensorFlow's streams.

TensorFlow does not say which streams it uses, for kernels or for copies. So these events concern the whole
CUDA context, which drivers allow from CUDA 12.5. With an older driver, the host waits instead.
"""

from typing import Any

from cuda.bindings import driver

Event = Any

_FIRST_WITH_CONTEXT_EVENTS = 12050
_SUCCESS, _NOT_READY = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_NOT_READY


def _checked(result: tuple[Any, ...]) -> Any:
    """Each function of the driver returns its status, and then its result if it has one."""
    if result[0] != _SUCCESS:
        raise RuntimeError(f"CUDA's driver failed with {result[0].name}")
    return result[-1]


class Stream:
    """A CUDA stream for transfers, which can wait for TensorFlow's work and be waited for."""

    def __init__(self) -> None:
        _checked(driver.cuInit(0))
        # A rank sees only its own GPU, and TensorFlow uses that one's primary context.
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(0))))
        self.enter()
        self._stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.handle = int(self._stream)
        self._context_events = _checked(driver.cuDriverGetVersion()) >= _FIRST_WITH_CONTEXT_EVENTS
        self._spare_events: list[Event] = []

    def enter(self) -> None:
        """Lets this thread call the other methods, and NCCL."""
        _checked(driver.cuCtxSetCurrent(self._context))

    def _event(self) -> Event:
        try:
            return self._spare_events.pop()
        except IndexError:
            return _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def recycle(self, *events: Event) -> None:
        self._spare_events += events

    def after_tensorflow(self) -> Event:
        """An event that follows all work so far, on every stream.

        This and `hold_tensorflow` would break a CUDA graph that XLA is recording. So call them only from
        the thread that runs the step, where they come between its calls of TensorFlow.
        """
        event = self._event()
        if self._context_events:
            _checked(driver.cuCtxRecordEvent(self._context, event))
        else:
            _checked(driver.cuCtxSynchronize())  # The event has no work left to wait for.
        return event

    def hold_tensorflow(self, event: Event) -> None:
        """Makes all later work, on every stream, wait for the event."""
        if self._context_events:
            _checked(driver.cuCtxWaitEvent(self._context, event))
        else:
            _checked(driver.cuEventSynchronize(event))

    def after_transfers(self) -> Event:
        """An event that follows this stream's work so far."""
        event = self._event()
        _checked(driver.cuEventRecord(event, self._stream))
        return event

    def hold_transfers(self, event: Event) -> None:
        """Makes this stream's later work wait for the event."""
        _checked(driver.cuStreamWaitEvent(self._stream, event, 0))

    def reached(self, event: Event) -> bool:
        result = driver.cuEventQuery(event)
        if result[0] == _NOT_READY:
            return False
        _checked(result)
        return True
