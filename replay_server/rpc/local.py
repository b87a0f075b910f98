"""A shard's Unix socket, on which clients of its host open their streams."""

import asyncio
import contextlib
import hmac
import secrets
import socket
import stat
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from replay_common.errors import ReplayError
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.local import HELLO, METHODS, TICKET_BYTES, socket_address
from replay_server.rpc.direct import Handler, cancel_all
from replay_server.rpc.lending import Allowance
from replay_server.rpc.local_call import SocketCall
from replay_server.storage.disk_log import BACKGROUND

_HELLO_WAIT = 10.0  # seconds
_MOST_STRANGERS = 1024  # connections that have yet to show the ticket
_ACCEPT_PAUSE = 0.1  # seconds, while the shard has no descriptor to spare
_PREFIX, _SUFFIX = "replay-", ".sock"


@contextlib.asynccontextmanager
async def serving_locally(
    directory: Path | None, handlers: Mapping[str, Handler], allowance: Allowance, most: int
) -> AsyncIterator[pb.Door | None]:
    """Gives what `Describe` must tell. Since only that tells the ticket, the socket lets in just
    those whom the token and TLS do. It has at most `most` connections.
    """
    if sys.platform != "linux":
        yield None
        return
    door = pb.Door(name=_PREFIX + secrets.token_hex(12) + _SUFFIX, in_directory=bool(directory))
    door.ticket = secrets.token_bytes(TICKET_BYTES)
    with _listening(door.name, directory) as listener:
        accepting = _Accepting(door.ticket, handlers, allowance, most)
        accepting.tasks.add(asyncio.create_task(accepting.run(listener), name=BACKGROUND))
        try:
            yield door
        finally:
            await cancel_all(accepting.tasks)


@contextlib.contextmanager
def _listening(name: str, directory: Path | None) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as stack:
        try:
            if directory is not None:
                directory.mkdir(parents=True, exist_ok=True)
                _remove_dead_sockets(directory)
            # It gets its name once it listens, or another shard might take it for dead.
            with socket_address(f".{name}" if directory else name, directory) as address:
                listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            if directory is not None:
                (directory / f".{name}").chmod(0o666)
                stack.callback((directory / f".{name}").rename(directory / name).unlink, True)
        except OSError as error:
            raise ReplayError(f"can't make a socket in socket_dir {directory}: {error}") from None
        listener.setblocking(False)
        yield listener


def _remove_dead_sockets(directory: Path) -> None:
    """Those that killed shards have left."""
    for path in directory.glob(f"{_PREFIX}*{_SUFFIX}"):
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
            probe.setblocking(False)
            try:
                with socket_address(path.name, directory) as address:
                    probe.connect(address)
            except ConnectionRefusedError:
                if stat.S_ISSOCK(path.lstat().st_mode):
                    path.unlink()


class _Accepting:
    def __init__(
        self, ticket: bytes, handlers: Mapping[str, Handler], allowance: Allowance, most: int
    ) -> None:
        self._ticket, self._handlers, self._allowance, self._most = (
            ticket,
            handlers,
            allowance,
            most,
        )
        self.tasks: set[asyncio.Task[None]] = set()
        self._strangers = 0

    async def run(self, listener: socket.socket) -> None:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                await asyncio.sleep(_ACCEPT_PAUSE)
                continue
            if len(self.tasks) > self._most or self._strangers >= _MOST_STRANGERS:
                client.close()  # Its client goes on over gRPC.
            else:
                self.tasks.add(task := asyncio.create_task(self._serve(client), name=BACKGROUND))
                task.add_done_callback(self.tasks.discard)
            await asyncio.sleep(0)

    async def _serve(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            if (method := await self._hello(client)) is not None:
                with contextlib.closing(SocketCall(client, self._allowance)) as call:
                    await call.answer(self._handlers[method])

    async def _hello(self, client: socket.socket) -> str | None:
        """The method that the client asks for, if it has the ticket."""
        hello, loop = b"", asyncio.get_running_loop()
        self._strangers += 1
        try:
            async with asyncio.timeout(_HELLO_WAIT):
                while len(hello) < HELLO.size:
                    if not (data := await loop.sock_recv(client, HELLO.size - len(hello))):
                        return None
                    hello += data
        finally:
            self._strangers -= 1
        ticket, method = HELLO.unpack(hello)
        is_known = hmac.compare_digest(ticket, self._ticket) and method < len(METHODS)
        return METHODS[method] if is_known else None
