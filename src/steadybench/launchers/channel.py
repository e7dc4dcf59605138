"""Messages between processes: one JSON value a line, over a socket.

JSON and not pickle, because the two ends may be different versions of Python.
"""

import json
import math
import select
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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
        self._sending = threading.Lock()
        self._lines: list[bytearray] = []
        self._partial = bytearray()

    def send(self, message: Any) -> None:
        """From any thread. If the other end is gone, `receive` tells so, after all that it said before it went."""
        with self._sending, suppress(ConnectionError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, deadline: float = math.inf) -> Any:
        """Sleep until a message comes. Raises EOFError, or TimeoutError once `time.monotonic()` passes `deadline`."""
        while not self._lines:
            if not speaking([self], deadline):
                raise TimeoutError
            try:
                chunk = self.socket.recv(1 << 16)
            except ConnectionError:
                chunk = b""
            if not chunk:
                raise EOFError
            self._partial += chunk
            if b"\n" in chunk:
                *self._lines, self._partial = self._partial.split(b"\n")
        return json.loads(self._lines.pop(0))

    def close(self) -> None:
        self.socket.close()


def speaking(channels: Sequence[Channel], deadline: float) -> list[Channel]:
    """Sleep until some of them have a message or have ended. None of them, once the deadline has passed."""
    if waiting := [channel for channel in channels if channel._lines]:
        return waiting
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
