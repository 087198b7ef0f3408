"""A rank that works for a script: it holds weights, and runs the graphs that the script's process sends."""

import gc
import os
import signal
import socket
import time
import traceback
from contextlib import suppress
from typing import Any

from mgpu.comm import TransportOutOfMemory
from mgpu.errors import MgpuError
from mgpu.frontends.keras.wire import Wire
from mgpu.worker.device_setup import reserve, set_up_device
from mgpu.worker.heartbeat import WORLD, Heartbeat
from mgpu.worker.job import Job, Reporter

_CONNECTING_SECONDS = 10


def _connect(addresses: list[Any], key: bytes) -> Wire:
    for address in addresses:
        with suppress(OSError):
            local = isinstance(address, str)
            connected = socket.socket(socket.AF_UNIX if local else socket.AF_INET)
            connected.settimeout(_CONNECTING_SECONDS)
            connected.connect(address if local else tuple(address))
            connected.settimeout(None)  # The script greets its ranks only when it first needs them.
            return Wire(connected, key, b"rank", b"script")
    raise MgpuError(f"{socket.gethostname()} cannot reach the script's process at {addresses}.")


def serve(job: Job, rank: int, report: Reporter) -> None:
    assert job.script is not None
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The script may want their weights, to save them.
    heartbeat = Heartbeat(report, rank, min(job.hang_seconds / 8, 2))
    gc.disable()  # Importing makes millions of objects and frees few.
    set_up_device(job.devices[rank])

    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(True)  # As the script has it without mgpu.
    reserve(job.devices[rank])
    with heartbeat.joining():
        from mgpu.comm.world import World
    from mgpu.engine.timeline import Timeline
    from mgpu.frontends.keras.rank_state import RankState

    world = World(job.transport)
    gc.freeze()
    gc.enable()
    with heartbeat.idle():
        wire = _connect(job.script["addresses"], bytes.fromhex(job.script["key"]))
    wire.send(rank)
    report("training")
    heartbeat.mark, heartbeat.stalled = lambda: world.waited, lambda: world.stalled

    def receive() -> Any:
        with heartbeat.idle():
            return wire.receive()

    def call_back(*question: Any) -> Any:
        wire.send(("callback", question))
        return receive()

    timeline = Timeline(world, job.run, job.profile)
    state, answered = RankState(world, call_back, timeline), time.perf_counter()
    try:
        while (order := receive())[0] != "close":
            state.waited = time.perf_counter() - answered
            wire.send(("result", getattr(state, order[0])(*order[1])))
            answered = time.perf_counter()
        timeline.finish()
    except tf.errors.ResourceExhaustedError:
        _fail(wire, "memory", f"Rank {rank} ran out of memory. Its log is {job.log(rank)}.")
    except TransportOutOfMemory:
        _fail(wire, "reserve", f"NCCL ran out of memory on rank {rank}.")
    except tf.errors.OpError as error:
        if WORLD in traceback.format_exc():
            raise
        _fail(wire, "error", type(error)(None, None, error.message))
    wire.send(("result", None))
    report("end", reason="done")
    world.close()


def _fail(wire: Wire, kind: str, cause: Any) -> None:
    """The script's process ends all ranks when it hears of this."""
    traceback.print_exc()
    wire.send((kind, cause))
    with suppress(OSError):
        wire.receive()
    os._exit(1)
