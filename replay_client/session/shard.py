"""Whether a shard is up."""

import logging
import threading
import time
from concurrent.futures import Future
from typing import Any

from replay_client.transport.connection import Call, Connection, NoAnswerError

log = logging.getLogger("replay_client")


class Shard:
    def __init__(self, address: str, connection: Connection) -> None:
        self.address, self.connection = address, connection
        self.index = -1  # until discovery has placed it
        self.down_since: float | None = None
        self.last_error = ""
        self.open_streams: set[Call] = set()
        self._lock = threading.Lock()  # its streams all break at once, and only one may warn
        self._closed = False

    def __str__(self) -> str:
        return f"shard {self.index} at {self.address}" if self.index >= 0 else self.address

    @property
    def up(self) -> bool:
        return self.down_since is None

    def reply(self, call: Future[Any]) -> Any:
        """Waits for a call's response. If none comes, marks the shard down and returns None."""
        if isinstance(error := call.exception(), NoAnswerError):
            self.mark_down(str(error))
            return None
        return call.result()

    def mark_up(self) -> None:
        if self.down_since is not None:
            self.down_since = None
            log.info("%s is back", self)

    def mark_down(self, why: str) -> None:
        self.last_error = why
        with self._lock:
            if self.down_since is not None:
                return
            self.down_since = time.monotonic()
        if self.index >= 0 and not self._closed:
            log.warning("%s is down; it is left out until it answers again (%s)", self, why)
        # Nothing new is sent to it now, so only a stream that opens anew can show that it is back.
        for stream in list(self.open_streams):
            stream.cancel()

    def close(self) -> None:
        self._closed = True
        self.connection.close()
