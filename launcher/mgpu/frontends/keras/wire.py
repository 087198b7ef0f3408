"""The connection between the script's process and a rank. Free of TensorFlow."""

import hmac
import pickle
import secrets
import socket
import struct
from typing import Any, NamedTuple

_SIZE = struct.Struct("Q")
_CHALLENGE_BYTES = 32
_IN_BAND = 1 << 16
"""An array of more bytes travels by itself, without being copied."""


class StepAnswer(NamedTuple):
    """What a rank says after a step."""

    results: list[dict[str, Any]]
    """Those of each micro-batch."""
    outputs: list[Any]
    """Those of the update."""
    peak_bytes: int


class Wire:
    """Carries Python objects. Nothing is unpickled until the peer has shown that it has the launch's key."""

    def __init__(self, connected: socket.socket, key: bytes, role: bytes, peer: bytes) -> None:
        self.socket = connected
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.sendall(challenge := secrets.token_bytes(_CHALLENGE_BYTES))
        connected.sendall(hmac.digest(key, role + self._read(_CHALLENGE_BYTES), "sha256"))
        expected = hmac.digest(key, peer + challenge, "sha256")
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise ConnectionError("The peer does not belong to this launch.")
        connected.settimeout(None)

    def _read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise ConnectionError("The peer has closed the connection.")
            rest = rest[count:]
        return data

    def _read_frame(self) -> bytearray:
        return self._read(*_SIZE.unpack(self._read(_SIZE.size)))

    def send(self, message: Any) -> None:
        large: list[memoryview] = []

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes > _IN_BAND:
                large.append(buffer.raw())
            return buffer.raw().nbytes <= _IN_BAND

        body = pickle.dumps(message, 5, buffer_callback=stays_in_band)
        self.socket.sendall(_SIZE.pack(len(body)) + body)
        for buffer in large:
            self.socket.sendall(_SIZE.pack(buffer.nbytes))
            self.socket.sendall(buffer)

    def receive(self) -> Any:
        return pickle.loads(self._read_frame(), buffers=iter(self._read_frame, None))
