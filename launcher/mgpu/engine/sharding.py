"""Gathering a block's sharded weights just ahead of their use, and scattering its gradients just after.

While one block computes, the next one's weights arrive and the previous one's gradients leave. So a rank has
the whole weights of at most two blocks at a time, and the whole gradients of one.
"""

import functools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from mgpu.comm.buffers import add, after, empty
from mgpu.comm.world import Named, World
from mgpu.engine.fast_call import FastCall
from mgpu.engine.flat_params import Bucket
from mgpu.engine.transfers import Overlapped

Buckets = tuple[Bucket, ...]


class _Calls(NamedTuple):
    """What is done with one bucket on the device."""

    allocate_weights: FastCall
    unpack: FastCall
    allocate_sum: FastCall
    accumulate: FastCall


def _calls(bucket: Bucket) -> _Calls:
    def unpack(flat: tf.Tensor) -> list[tf.Tensor]:
        return [
            tf.reshape(tf.slice(flat, [x.offset], [math.prod(x.weight.shape)]), x.weight.shape)
            for x in bucket.slots
        ]

    def accumulate(part: tf.Tensor) -> tf.Tensor:
        return after([add(bucket.own_gradients, tf.ensure_shape(part, [bucket.share]))])

    return _Calls(
        FastCall(lambda: empty([bucket.size], bucket.weights.dtype)),
        FastCall(unpack),
        FastCall(lambda: empty([bucket.share], tf.float32)),
        FastCall(accumulate),
    )


class Shards:
    """A rank's transfers of sharded buckets. All that hold a bucket make the same calls in the same order."""

    def __init__(self, world: World) -> None:
        self._world, self._calls = world, functools.cache(_calls)
        self._expected: deque[Buckets] = deque()
        self._arriving: dict[Bucket, tuple[tf.Tensor, Overlapped]] = {}
        self._present: dict[Bucket, Named] = {}
        self._leaving: list[tuple[Bucket, tf.Tensor, Overlapped]] = []

    def expect(self, needs: Iterable[Buckets]) -> None:
        """Tells which buckets the coming calls of `gather` will ask for, in their order."""
        self._expected = deque(filter(None, needs))
        self._prefetch()

    def _prefetch(self) -> None:
        for bucket in self._expected[0] if self._expected else ():
            if bucket not in self._present and bucket not in self._arriving:
                (whole,) = self._calls(bucket).allocate_weights()
                start = functools.partial(
                    self._world.start_all_gather, bucket.holders, part=bucket.own_weights
                )
                self._arriving[bucket] = whole, Overlapped(self._world, start, whole)

    def gather(self, buckets: Buckets) -> Named:
        """Returns their whole weights by path, and starts on those of the next call."""
        if not buckets:
            return {}
        expected = self._expected.popleft()
        assert buckets == expected
        for bucket in (bucket for bucket in buckets if bucket in self._arriving):
            whole, transfer = self._arriving.pop(bucket)
            transfer.finish()
            paths = [slot.weight.path for slot in bucket.slots]
            self._present[bucket] = dict(zip(paths, self._calls(bucket).unpack(whole), strict=True))
        weights = {path: x for bucket in buckets for path, x in self._present[bucket].items()}
        following = self._expected[0] if self._expected else ()
        self._present = {bucket: x for bucket, x in self._present.items() if bucket in following}
        self._prefetch()
        return weights

    def scatter(self, buckets: Sequence[Bucket], gradients: Sequence[tf.Tensor]) -> None:
        """Starts to sum these whole gradients over their holders. `settle` completes that."""
        for bucket, whole in zip(buckets, gradients, strict=True):
            (part,) = self._calls(bucket).allocate_sum()
            start = functools.partial(self._world.start_reduce_scatter, bucket.holders)
            self._leaving.append((bucket, part, Overlapped(self._world, start, whole, part)))

    def settle(self) -> None:
        """Adds this rank's part of each sum to the store, which frees the whole gradients."""
        for bucket, part, transfer in self._leaving:
            transfer.finish()
            self._calls(bucket).accumulate(part)
        self._leaving = []
