"""The program of two ranks on null GPUs, for test_transfers.py. Each writes its findings as JSON.

It runs the same exchanges with the transport as it is, and then with each of its orderings taken out.
"""

import json
import sys
import time
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import tensorflow as tf
from cuda.bindings import driver
from mpi4py import MPI

import null_gpu
from helpers import eventually
from mgpu.comm.addresses import address, on_gpu
from mgpu.comm.buffers import view, write, zeros
from mgpu.comm.stream_queue import StreamQueue
from mgpu.comm.world import Alarm, World
from null_gpu.marks import mark

BOTH, COUNT = (0, 1), 1024
RANK, PEER = MPI.COMM_WORLD.rank, 1 - MPI.COMM_WORLD.rank
WHOLE, OTHER = zeros([2 * COUNT], tf.float32), zeros([2 * COUNT], tf.float32)
PART = view(WHOLE, RANK * COUNT, COUNT)


def connected():
    world = World("nccl")
    world.connect([BOTH])
    return world


def compute(x):
    return tf.raw_ops.AddV2(x=x, y=x)


def exchange(world):
    """Every kind of transfer. Work lies on both sides of each, so that none of its orderings is spare."""
    write(WHOLE, compute(OTHER))
    world.start_reduce_scatter(BOTH, WHOLE, PART)
    compute(OTHER)
    world.finish()
    write(PART, compute(PART))
    world.start_all_gather(BOTH, WHOLE, PART)
    world.finish()
    compute(world.all_gather(BOTH, compute(world.reduce_scatter(BOTH, compute(WHOLE)))))
    for sender in BOTH:
        if sender == RANK:
            world.share(None)
            world.send(PEER, {"x": compute(OTHER)})
            compute(OTHER)  # The allocator would give this the memory of a sent tensor that is not kept.
            world.finish()
            compute(OTHER)
        else:
            arriving = world.receive(PEER)
            compute(OTHER)  # And it gives this one's memory to the tensor that arrives.
            world.share(None)
            compute(world.wait(arriving)["x"])
    world.share(None)


def without(function):
    return patch.object(driver, function, lambda *arguments: (driver.CUresult.CUDA_SUCCESS,))


def sent_tensors_not_kept():
    make_ready = StreamQueue._make_ready

    def forget(queue, transfer, tensors):
        if transfer.header is not None:
            tensors = [
                SimpleNamespace(_mgpu_address=address(x), shape=x.shape, dtype=x.dtype) for x in tensors
            ]
        make_ready(queue, transfer, tensors)

    return patch.object(StreamQueue, "_make_ready", forget)


@contextmanager
def receive_ready_before_its_allocation():
    receive, make_ready, events = StreamQueue.receive, StreamQueue._make_ready, []

    def receive_and_record(queue, peer):
        events.append(queue._stream.after_tensorflow())
        return receive(queue, peer)

    def use_that_event(queue, transfer, tensors):
        event = events.pop() if transfer.arrival else queue._stream.after_tensorflow()
        with patch.object(queue._stream, "after_tensorflow", lambda: event):
            make_ready(queue, transfer, tensors)

    with patch.multiple(StreamQueue, receive=receive_and_record, _make_ready=use_that_event):
        yield


def use_before_finish(world):
    world.start_all_gather(BOTH, WHOLE, PART)
    compute(WHOLE)


def odd_tensors(world):
    """TensorFlow keeps the first on the host, and would allocate the next two there."""
    ids = tf.function(lambda x: tf.cast(x, tf.int32))(OTHER)
    assert not on_gpu(ids)
    message = {"ids": ids, "mask": OTHER > 0, "bits": tf.cast(OTHER, tf.uint32), "none": OTHER[:0]}
    for tensors in (message, {}):
        if RANK == 0:
            world.send(PEER, tensors)
        else:
            found = world.wait(world.receive(PEER))
            assert [(x.shape, x.dtype) for x in found.values()] == [
                (x.shape, x.dtype) for x in tensors.values()
            ]
    assert world.all_gather(BOTH, ids).shape == [4 * COUNT]


def section(name, world, program=exchange, mutation=None):
    """Returns the calls of the driver that it made."""
    mark(f"section {name}")
    before = null_gpu.own_counts()
    with mutation or nullcontext():
        program(world)
        world.finish()
    counts = null_gpu.own_counts() - before
    world.drain()
    mark("section none")
    driver.cuCtxSynchronize()
    return null_gpu.totals(counts)


def orderings():
    world = connected()
    with patch.object(driver, "cuDriverGetVersion", lambda: (driver.CUresult.CUDA_SUCCESS, 12020)):
        old = connected()
    section("first", world)
    counts = {"sound": section("sound", world), "old": section("old", old)}
    section("odd", world, odd_tensors)
    section("use_before_finish", world, use_before_finish)
    for function in ("cuCtxRecordEvent", "cuStreamWaitEvent", "cuEventRecord", "cuCtxWaitEvent"):
        section(function, world, mutation=without(function))
    for function in ("cuCtxSynchronize", "cuEventSynchronize"):
        section(function, old, mutation=without(function))
    for mutation in (sent_tensors_not_kept, receive_ready_before_its_allocation):
        section(mutation.__name__, world, mutation=mutation())
    mark("end")
    return counts


def started():
    return null_gpu.own_counts()["transfers"]


def late_peer():
    """Rank 0 queues first, and does not call its world again until the transfer has started."""
    world = connected()
    before = started()
    if RANK == 0:
        world.start_reduce_scatter(BOTH, WHOLE, PART)
    started_alone = started() - before
    MPI.COMM_WORLD.Barrier()
    if RANK == 1:
        world.start_reduce_scatter(BOTH, WHOLE, PART)
    eventually(lambda: started() > before)
    world.finish()
    return started_alone


def abandoned(joined):
    """Rank 1 gives up, having queued two transfers or none. Then rank 0 queues them."""
    world = connected()
    before = null_gpu.own_counts()
    if RANK == 1:
        for _ in range(2 * joined):
            world.start_reduce_scatter(BOTH, WHOLE, PART)
        world.abandon()
    MPI.COMM_WORLD.Barrier()
    heard = None
    if RANK == 0:
        for _ in range(2):
            world.start_reduce_scatter(BOTH, WHOLE, PART)
        try:
            world.finish()
        except Alarm:
            heard = True
            world.abandon()
    eventually(lambda: started() - before["transfers"] >= joined)
    world.share(None)
    time.sleep(0.1)  # For a transfer that should not start to do so.
    counts = null_gpu.own_counts() - before
    return {"heard": heard, "started": counts["transfers"], "held": counts["cuCtxWaitEvent"]}


def hanging():
    world = connected()
    world.drain()
    readings = [world.stalled, world.stalled]
    null_gpu.hang_transfers(True)
    world.start_all_gather(BOTH, WHOLE, PART)
    world.finish()
    readings += [world.stalled, world.stalled]
    null_gpu.hang_transfers(False)
    world.drain()
    return [*readings, world.stalled]


def failing(function, status):
    null_gpu.fail_next(function, status)
    try:
        connected()
    except Exception as error:
        return type(error).__name__
    return None


def horovod_calls():
    """For the sum and the gathering of a buffer of 4 Mi elements."""
    if not find_spec("horovod"):
        return None
    import horovod.tensorflow as hvd

    world = World("horovod")
    world.connect([BOTH])
    whole = zeros([4 << 20], tf.float32)
    part = view(whole, RANK * (2 << 20), 2 << 20)
    spies = {name: Mock(wraps=getattr(hvd, name)) for name in ("reducescatter", "allgather")}
    with patch.multiple(hvd, **spies):
        world.start_reduce_scatter(BOTH, whole, part)
        world.start_all_gather(BOTH, whole, part)
        world.finish()
    hvd.shutdown()
    return [spy.call_count for spy in spies.values()]


if __name__ == "__main__":
    findings = {
        "counts": orderings(),
        "started_alone": late_peer(),
        "never_joined": abandoned(joined=False),
        "joined": abandoned(joined=True),
        "stalled": hanging(),
        "horovod": horovod_calls(),
        "errors": [
            failing("ncclCommInitRankScalable", null_gpu.NCCL_OUT_OF_MEMORY),
            failing("ncclAllGather", null_gpu.NCCL_OUT_OF_MEMORY),
            failing("ncclAllGather", status=2),
        ],
    }
    Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(findings))
    MPI.COMM_WORLD.Barrier()
