"""Calls from clients in the shard's own process. A batch's arrays are handed over as they are."""

import asyncio
import collections
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import grpc
import numpy as np

from replay_common.arrays import Rows
from replay_common.connection import SERVICE
from replay_common.recycling import recycled
from replay_common.wire.attachments import copy_into
from replay_common.wire.drawn import Attaching
from replay_common.wire.framing import Frame
from replay_server.rpc.direct import DirectCall, Handler, cancel_all
from replay_server.rpc.token import TokenCheck

Receive = Callable[[Any, list[Rows]], None]

_UNAVAILABLE, _UNAUTHENTICATED = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED


class _Call(DirectCall):
    attaching = Attaching(least_bytes=1, most_growth=math.inf)

    def __init__(self, loop: asyncio.AbstractEventLoop, receive: Receive) -> None:
        super().__init__("inline")
        self._loop, self._receive = loop, receive
        self._requests: collections.deque[bytes | None] = collections.deque()
        self._arrived = asyncio.Event()
        self.ended: Future[tuple[int, str]] = Future()

    def put(self, request: bytes | None) -> None:
        self._requests.append(request)
        call_in(self._loop, self._arrived.set)

    async def read(self) -> Any:
        while not self._requests:
            self._arrived.clear()
            await self._arrived.wait()
        return grpc.aio.EOF if (request := self._requests.popleft()) is None else request

    async def write(self, response: Any) -> None:
        self._receive(response, [])

    async def send(self, response: Frame, attachments: Sequence[Frame]) -> None:
        self._receive(b"".join(response.buffers), _own_arrays(attachments))

    async def end(self, status: int, reason: str) -> None:
        self.finish(status, reason)

    def finish(self, status: int, reason: str) -> None:
        if not self.ended.done() and self.ended.set_running_or_notify_cancel():
            self.ended.set_result((status, reason))


def _own_arrays(attachments: Sequence[Frame]) -> list[Rows]:
    """Each shares its memory with nothing else, so the user can keep and change it."""
    arrays: dict[int, Rows] = {}
    for attachment in attachments:
        rows = attachment.buffers[0]
        if not isinstance(rows, np.ndarray) or not rows.flags.owndata or id(rows) in arrays:
            copy_into((rows := recycled((attachment.size,))).data, attachment)
        arrays[id(rows)] = rows
    return list(arrays.values())


def call_in(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> bool:
    """From any thread. False if the loop has closed."""
    try:
        loop.call_soon_threadsafe(callback)
    except RuntimeError:
        return False
    return True


class InlineShard:
    def __init__(self, handlers: Mapping[str, Handler], tokens: TokenCheck) -> None:
        self._handlers, self._tokens = handlers, tokens
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._calls: set[_Call] = set()
        self._is_closed = False

    def open(self, method: str, token: str | None, receive: Receive) -> _Call:
        self._calls.add(call := _Call(self._loop, receive))
        call.ended.add_done_callback(lambda _: self._calls.discard(call))
        given = f"Bearer {token}" if token else ""
        if fault := self._tokens.fault(f"/{SERVICE.full_name}/{method}", given):
            call.finish(_UNAUTHENTICATED.value[0], fault)
        elif self._is_closed or not call_in(self._loop, lambda: self._start(method, call)):
            call.finish(_UNAVAILABLE.value[0], "the server has stopped")
        return call

    async def close(self) -> None:
        self._is_closed = True
        await cancel_all(self._tasks)
        for call in list(self._calls):
            call.finish(_UNAVAILABLE.value[0], "the server has stopped")

    def _start(self, method: str, call: _Call) -> None:
        async def handle(_: None, context: _Call) -> None:
            is_stream = SERVICE.methods_by_name[method].client_streaming
            request = None if is_stream else await context.read()
            if (response := await self._handlers[method](request, context)) is not None:
                await context.write(response)

        if not self._is_closed:
            self._tasks.add(task := asyncio.create_task(call.answer(handle)))
            task.add_done_callback(self._tasks.discard)
            call.ended.add_done_callback(
                lambda end: end.cancelled() and call_in(self._loop, task.cancel)
            )
