"""The ranks, as the script's process sees them: it starts them, calls their methods, and ends them."""

import secrets
import select
import socket
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from mgpu.cluster import network
from mgpu.cluster.supervisor import FAILURES, supervise
from mgpu.cluster.watchdog import Lost
from mgpu.frontends.keras.wire import Wire
from mgpu.worker.job import Job

_PATIENCE = 0.2
"""Seconds between two looks at whether the ranks are still alive."""
_GREETING_SECONDS = 10


class Ranks:
    """One start of the ranks. After any failure they are gone, and a new start takes their place."""

    def __init__(self, job: Job, show: Callable[[dict[str, Any]], None]) -> None:
        """Returns at once. The first call waits for them."""
        self._count, self._key = len(job.devices), secrets.token_bytes(32)
        self._wires: list[Wire] = []
        self._listening = ExitStack()
        if any(device.route for device in job.devices):
            self._server = self._listening.enter_context(socket.create_server(("", 0)))
            hosts = [interface.address for interface in network.usable(network.interfaces())]
            addresses: list[Any] = [(host, self._server.getsockname()[1]) for host in hosts]
        else:
            folder = self._listening.enter_context(tempfile.TemporaryDirectory(prefix="mgpu-", dir="/tmp"))
            addresses = [str(Path(folder, "script"))]
            self._server = self._listening.enter_context(
                socket.create_server(addresses[0], family=socket.AF_UNIX)
            )
        script = (job.script or {}) | {"addresses": addresses, "key": self._key.hex()}
        self._ending, self._end = threading.Event(), Future[Any]()

        def watch() -> None:
            try:
                self._end.set_result(supervise(job.model_copy(update={"script": script}), show, self._ending))
            except Exception as error:
                self._end.set_exception(error)

        threading.Thread(target=watch, name="supervisor", daemon=True).start()

    def _readable(self, sockets: list[socket.socket]) -> list[socket.socket]:
        while not (ready := select.select(sockets, [], [], _PATIENCE)[0]):
            if self._end.done():
                self._raise_cause()
        return ready

    def _raise_cause(self) -> NoReturn:
        raise self._end.exception() or Lost("The ranks ended before the script did.", [], tries=1)

    def _accept(self) -> None:
        joined: dict[int, Wire] = {}
        while len(joined) < self._count:
            self._readable([self._server])
            connected = self._server.accept()[0]
            connected.settimeout(_GREETING_SECONDS)
            with suppress(OSError):
                wire = Wire(connected, self._key, b"script", b"rank")
                joined[wire.receive()] = wire
        self._wires = [joined[rank] for rank in range(self._count)]
        self._listening.close()

    def call(self, method: str, arguments: Sequence[Sequence[Any]], serve: Any = None) -> list[Any]:
        """Calls the method on every rank, each with its own arguments. `serve` answers their callbacks."""
        if not self._wires:
            self._accept()
        try:
            for wire, own in zip(self._wires, arguments, strict=True):
                wire.send((method, own))
        except OSError:
            self._raise_cause()
        waiting, results = {wire.socket: wire for wire in self._wires}, {}
        while waiting:
            for wire in map(waiting.__getitem__, self._readable([*waiting])):
                try:
                    kind, answer = wire.receive()
                except OSError:
                    self._raise_cause()
                if kind == "callback":
                    wire.send(serve(*answer))
                elif kind == "result":
                    results[waiting.pop(wire.socket)] = answer
                else:
                    raise answer if kind == "error" else FAILURES[kind](answer)
        return [results[wire] for wire in self._wires]

    def stop(self, orderly: bool = False) -> None:
        """Returns when no rank is left. Unless they are idle and it is done `orderly`, they are killed."""
        if orderly and self._wires:
            with suppress(Exception):
                self.call("close", [()] * self._count)
                self._end.exception(_GREETING_SECONDS)
        self._ending.set()
        self._end.exception()
        self._listening.close()
        for wire in self._wires:
            wire.socket.close()
