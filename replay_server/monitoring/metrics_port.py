"""Accepts the connections of Prometheus, and hands each to prometheus_client's HTTP handler.

That library's own server listens at one address only, and gives every caller a thread for as long
as it likes. This port asks for no token, so idle callers could use up the shard's files.
"""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from replay_server.machine import listening

MAX_SCRAPES = 32  # at once
_MAX_SILENCE = 10  # seconds


@contextlib.contextmanager
def answering_scrapes(host: str, port: int, registry: CollectorRegistry) -> Iterator[None]:
    handler, room = MetricsHandler.factory(registry), threading.Semaphore(MAX_SCRAPES)

    def accept(listener: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the caller has left already
            connection, caller = listener.accept()
            if room.acquire(blocking=False):
                threading.Thread(target=answer, args=[connection, caller], daemon=True).start()
            else:
                connection.close()

    def answer(connection: socket.socket, caller: Any) -> None:
        try:
            with connection, contextlib.suppress(OSError):  # the caller left, or fell silent
                connection.settimeout(_MAX_SILENCE)
                handler(connection, caller, None)
        finally:
            room.release()

    loop = asyncio.get_running_loop()
    with listening(host, port) as listeners, contextlib.ExitStack() as stack:
        for listener in listeners:
            listener.setblocking(False)
            loop.add_reader(listener, accept, listener)
            stack.callback(loop.remove_reader, listener)
        yield
