"""What the handlers ask of a gRPC call, for the streams that come some other way."""

import abc
import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc

from replay_common.wire.versions import PROTOCOL, PROTOCOL_KEY
from replay_server.rpc.outlet import Outlet

Handler = Callable[[Any, Any], Awaitable[Any]]  # as `routing.guarded_handlers` makes them


class _AbortedError(Exception):
    pass


class DirectCall(Outlet):
    def __init__(self, peer: str) -> None:
        self._peer = peer

    @abc.abstractmethod
    async def read(self) -> bytes:
        """The next request. When the client has gone, the handler is cancelled instead."""

    @abc.abstractmethod
    async def end(self, status: int, reason: str) -> None: ...

    def peer(self) -> str:
        return self._peer

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return [(PROTOCOL_KEY, str(PROTOCOL))]

    async def abort(self, code: grpc.StatusCode, reason: str) -> NoReturn:
        raise _AbortedError(code.value[0], reason)

    async def answer(self, handler: Handler) -> None:
        status, reason = 0, ""
        try:
            await handler(None, self)
        except _AbortedError as error:
            status, reason = error.args
        await self.end(status, reason)


async def cancel_all(tasks: set[asyncio.Task[None]]) -> None:
    for task in (pending := list(tasks)):
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
