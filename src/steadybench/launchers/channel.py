"""Messages between processes: one JSON value a line, over a socket.

JSON and not pickle, because the two ends may be different versions of Python.
"""

import json
import math
import select
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol


class Alarm(Protocol):
    due: float  # by `time.monotonic()`

    def ring(self) -> None:
        """Ends the wait by raising, or moves `due` on."""


_alarm: ContextVar[Alarm | None] = ContextVar("alarm", default=None)


@contextmanager
def alarmed(alarm: Alarm | None) -> Iterator[None]:
    """The alarm breaks into every wait of this thread for a message: a worker's, its errand's or a fork server's."""
    token = _alarm.set(alarm)
    try:
        yield
    finally:
        _alarm.reset(token)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = bytearray()

    def send(self, message: Any) -> None:
        """Raises EOFError when the other end is gone."""
        try:
            self.socket.sendall(json.dumps(message).encode() + b"\n")
        except ConnectionError:
            raise EOFError from None

    def receive(self, deadline: float = math.inf) -> Any:
        """Sleep until a message comes. Raises EOFError, or TimeoutError once `time.monotonic()` passes `deadline`."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if not _readable([self], deadline):
                raise TimeoutError
            try:
                chunk = self.socket.recv(1 << 16)
            except ConnectionError:
                chunk = b""
            if not chunk:
                raise EOFError
            self._buffer += chunk
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        return json.loads(line)

    def close(self) -> None:
        self.socket.close()


def speaking(channels: Sequence[Channel], deadline: float) -> list[Channel]:
    """Sleep until some of them have a message or have ended. None of them, once the deadline has passed."""
    return [channel for channel in channels if b"\n" in channel._buffer] or _readable(channels, deadline)


def _readable(channels: Sequence[Channel], deadline: float) -> list[Channel]:
    poll, alarm = select.poll(), _alarm.get()
    for channel in channels:
        poll.register(channel.socket, select.POLLIN)
    while (now := time.monotonic()) < deadline:
        wake = min(deadline, alarm.due if alarm else math.inf, now + 86400)
        if events := dict(poll.poll(1000 * max(0, wake - now))):
            return [channel for channel in channels if channel.socket.fileno() in events]
        if alarm and time.monotonic() >= alarm.due:
            alarm.ring()
    return []
