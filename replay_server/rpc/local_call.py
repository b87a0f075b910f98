"""One stream over the Unix socket. It trusts nothing that it reads."""

import array
import asyncio
import collections
import contextlib
import math
import select
import socket
from collections.abc import Sequence
from typing import Any

from replay_common import limits
from replay_common.arrays import Rows
from replay_common.errors import InvalidInputError
from replay_common.wire.attachments import copy_into, parts_of
from replay_common.wire.drawn import Attaching
from replay_common.wire.framing import Frame
from replay_common.wire.local import HEADER, MOST_BUFFERS, Kind, peer_of, unsent
from replay_server.rpc.direct import DirectCall
from replay_server.rpc.lending import Allowance, Buffer, Lender

_LEAST_LENT = 128 * 1024  # bytes. Fewer fit in the socket at once, and are as quick that way.
_READ_BYTES = 64 * 1024  # malloc is slow with more
_MOST_READ = 4 * limits.MIB
_READ_AHEAD = limits.MIB  # of requests that wait their turn
_TIDY_EVERY = 1.0  # seconds


class SocketCall(DirectCall):
    attaching = Attaching(least_bytes=_LEAST_LENT, most_growth=math.inf)

    def __init__(self, client: socket.socket, allowance: Allowance) -> None:
        super().__init__(f"local:{peer_of(client).process}")
        self._socket, self._lender = client, Lender(allowance)
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._unread = bytearray()
        self._large: list[bytes] = []  # the pieces so far of a request that `_unread` lacks
        self._lacking = 0  # of its bytes
        self._read_bytes = _READ_BYTES
        self._requests: collections.deque[bytes | InvalidInputError] = collections.deque()
        self._waiting_bytes, self._is_reading = 0, False
        self._arrival: asyncio.Future[None] | None = None
        self._filled: dict[int, tuple[Rows, Buffer]] = {}  # what `lend` gave, by its id
        self._is_sending = self._has_sent = False
        self._timer: asyncio.TimerHandle | None = None
        self._set_reading(True)

    def close(self) -> None:
        self._set_reading(False)
        if self._timer is not None:
            self._timer.cancel()
        self._filled.clear()
        self._lender.close()

    # Reading.

    async def read(self) -> bytes:
        if self._requests:
            await asyncio.sleep(0)  # so that other clients get their turns
        else:
            self._arrival = self._loop.create_future()
            await self._arrival
        if isinstance(request := self._requests.popleft(), InvalidInputError):
            raise request
        self._waiting_bytes -= len(request) + HEADER.size
        if self._waiting_bytes <= _READ_AHEAD:
            self._set_reading(True)
        return request

    def _set_reading(self, is_reading: bool) -> None:
        if is_reading and not self._is_reading:
            self._loop.add_reader(self._socket.fileno(), self._receive)
        elif self._is_reading and not is_reading:
            self._loop.remove_reader(self._socket.fileno())
        self._is_reading = is_reading

    def _receive(self) -> None:
        try:
            data = self._socket.recv(min(self._lacking, _MOST_READ) or self._read_bytes)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            return self._hang_up()
        if self._lacking:
            self._large.append(data)
            self._lacking -= len(data)
            if not self._lacking:
                self._arrived(b"".join(self._large))
                self._large = []
        else:
            self._unread += data
            self._parse()
        if self._waiting_bytes > _READ_AHEAD:
            self._set_reading(False)
            self._tidy_soon()

    def _parse(self) -> None:
        unread = self._unread
        while len(unread) >= HEADER.size:
            kind, number, size = HEADER.unpack_from(unread)
            del unread[: HEADER.size]
            if kind == Kind.MESSAGE and not number and size <= limits.MAX_REQUEST_BYTES:
                request = bytes(unread[:size])
                del unread[:size]
                # After a large one, read a header alone: then the next may need no joining.
                self._read_bytes = HEADER.size if size > _READ_BYTES else _READ_BYTES
                if len(request) == size:
                    self._arrived(request)
                else:
                    self._large, self._lacking = [request] if request else [], size - len(request)
            elif kind == Kind.RETURN and not size:
                self._lender.take_back(number)
                self._tidy_soon()
            elif kind == Kind.FORGET and not size:
                self._lender.forget(number)
            else:
                fault = f"a frame of kind {kind} can't have the number {number} and {size:,} bytes"
                limit = f"a request has at most {limits.MAX_REQUEST_BYTES:,}"
                self._arrived(InvalidInputError(f"{fault}: {limit}"))
                self._waiting_bytes += 2 * _READ_AHEAD  # so that nothing more is read
                return

    def _arrived(self, request: bytes | InvalidInputError) -> None:
        self._requests.append(request)
        self._waiting_bytes += HEADER.size + (len(request) if isinstance(request, bytes) else 0)
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def _hang_up(self) -> None:
        self._set_reading(False)
        if self._task is not None:
            self._task.cancel()

    # Writing.

    def lend(self, shape: tuple[int, ...]) -> Rows | None:
        size = math.prod(shape)
        if size < _LEAST_LENT or (buffer := self._lender.lend(size)) is None:
            return None
        rows = buffer.memory[:size].reshape(shape)
        self._filled[id(rows)] = rows, buffer
        return rows

    async def send(self, response: Frame, attachments: Sequence[Frame]) -> None:
        frames: list[Any] = []
        for attachment in attachments:
            frames += self._framed(Kind.ATTACHMENT, attachment)
        frames += self._framed(Kind.MESSAGE, response)
        while self._filled:  # and not sent, since the view made other arrays of them
            self._lender.take_back(self._filled.popitem()[1][1].number)
        await self._send(frames)

    async def end(self, status: int, reason: str) -> None:
        text = reason.encode()
        await self._send([HEADER.pack(Kind.END, status, len(text)) + text])

    def _framed(self, kind: Kind, data: Frame) -> list[Any]:
        if data.size < _LEAST_LENT:
            return [b"".join([HEADER.pack(kind, 0, data.size), *data.buffers])]
        if filled := self._filled.pop(id(data.buffers[0]), None):
            return [HEADER.pack(kind, filled[1].number, data.size)]
        if (buffer := self._lender.lend(data.size)) is None:
            return [HEADER.pack(kind, 0, data.size), *parts_of(data)]
        copy_into(buffer.memory.data, data)
        return [HEADER.pack(kind, buffer.number, data.size)]

    async def _send(self, frames: list[Any]) -> None:
        lender, control = self._lender, []
        if lender.made or lender.forgotten:
            news = [(Kind.LEND, n) for n in lender.made] + [
                (Kind.FORGET, n) for n in lender.forgotten
            ]
            frames, lender.forgotten = (
                [b"".join(HEADER.pack(*each, 0) for each in news), *frames],
                [],
            )
            if lender.made:
                descriptors = array.array("i", lender.made.values())
                control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)]
        self._is_sending = self._has_sent = True
        while frames:
            try:
                sent = self._socket.sendmsg(frames[:MOST_BUFFERS], control)
            except BlockingIOError:
                await self._writable()
                continue
            except OSError:
                raise asyncio.CancelledError from None  # as when gRPC's client has gone
            if control:
                lender.close_descriptors()
                control = []
            frames = unsent(frames, sent)
        self._is_sending = False

    async def _writable(self) -> None:
        ready = asyncio.Event()
        self._loop.add_writer(self._socket.fileno(), ready.set)
        try:
            await ready.wait()
        finally:
            self._loop.remove_writer(self._socket.fileno())

    # Now and then.

    def _tidy_soon(self) -> None:
        self._timer = self._timer or self._loop.call_later(_TIDY_EVERY, self._tidy)

    def _tidy(self) -> None:
        """Frees an idle stream's buffers, and looks whether a client that isn't read has gone."""
        self._timer, lender = None, self._lender
        poll = select.poll()
        poll.register(self._socket, select.POLLRDHUP | select.POLLOUT)
        events = sum(each for _, each in poll.poll(0))
        if events & (select.POLLRDHUP | select.POLLHUP):
            return self._hang_up()
        if events & select.POLLOUT and not (self._has_sent or self._is_sending or lender.made):
            lender.forget_free()
            notice = b"".join(HEADER.pack(Kind.FORGET, each, 0) for each in lender.forgotten)
            with contextlib.suppress(OSError):  # So few bytes go whole, or not at all.
                self._socket.send(notice)
                lender.forgotten = []
        self._has_sent = False
        if lender.has_free or not self._is_reading:
            self._tidy_soon()
