"""Marks in the trace what `World` has promised, and when, for `ordering.py` to hold it to that."""

import ctypes
import functools
import itertools
import weakref
from types import ModuleType

from null_gpu.build import DRIVER
from null_gpu.hooks import after_import


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(DRIVER)


def mark(text: str) -> None:
    _driver().null_gpu_mark(text.encode())


@after_import("mgpu.comm.world")
def _mark_promises(module: ModuleType) -> None:
    from mgpu.comm.addresses import address

    numbers, futures = itertools.count(), weakref.WeakKeyDictionary()
    queued = [-1]

    def queue(kind: str) -> int:
        queued[0] = next(numbers)
        mark(f"queued {kind}")
        return queued[0]

    def noted(number, future):
        futures[future] = number
        return future

    class MarkingWorld(module.World):
        def start_reduce_scatter(self, ranks, whole, part):
            return noted(queue("collective"), super().start_reduce_scatter(ranks, whole, part))

        def start_all_gather(self, ranks, whole, part):
            return noted(queue("collective"), super().start_all_gather(ranks, whole, part))

        def send(self, peer, tensors):
            number = queue("send")
            for tensor in tensors.values():
                weakref.finalize(tensor, mark, f"freed {number} {address(tensor):x}")
            super().send(peer, tensors)

        def receive(self, peer):
            return noted(queue("receive"), super().receive(peer))

        def finish(self, last=None, kind="communication"):
            super().finish(last, kind)
            mark(f"finished {queued[0] if last is None else futures[last]}")

    module.World = MarkingWorld
