"""Messages between processes: one JSON value a line, over a socket.

JSON and not pickle, because the two ends may be different versions of Python.
"""

import json
import select
import socket
import time
from typing import Any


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

    def receive(self, deadline: float | None = None) -> Any:
        """Sleep until a message comes. Raises EOFError, or TimeoutError once `time.monotonic()` passes `deadline`."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if deadline is not None and not self._readable_by(deadline):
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

    @property
    def has_message(self) -> bool:
        """Whether one has been read from the socket already, so that polling the socket would miss it."""
        return b"\n" in self._buffer

    def _readable_by(self, deadline: float) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            if poll.poll(1000 * min(left, 86400)):
                return True
        return False

    def close(self) -> None:
        self.socket.close()
