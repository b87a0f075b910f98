"""The HTTP server of the metrics."""

import contextlib
import socket
import socketserver
import threading
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

MAX_SCRAPES = 32  # at once


class _Handler(WSGIRequestHandler):
    timeout = 10  # seconds

    def log_message(self, *_: Any) -> None:
        pass


class ScrapeServer(socketserver.ThreadingMixIn, WSGIServer):
    """prometheus_client's own would let idle callers use up the shard's threads and files."""

    daemon_threads, request_queue_size = True, 2 * MAX_SCRAPES

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        self._room = threading.Semaphore(MAX_SCRAPES)
        super().__init__((host, port), _Handler)

    def verify_request(self, *_: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, *request: Any) -> None:
        try:
            with contextlib.suppress(OSError):  # the caller left, or fell silent
                super().finish_request(*request)
        finally:
            self._room.release()
