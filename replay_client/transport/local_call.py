"""One stream over a shard's Unix socket, and the buffers that the shard lends on it."""

import array
import collections
import contextlib
import os
import queue
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay_client.transport.connection import NoAnswerError, error_for
from replay_client.transport.mapping import Mapping
from replay_common.arrays import Rows
from replay_common.errors import ReplayError
from replay_common.limits import MIB
from replay_common.recycling import recycled
from replay_common.wire.attachments import parts_of
from replay_common.wire.framing import Frame
from replay_common.wire.local import HEADER, MOST_BUFFERS, Kind, unsent

_READ_BYTES = 64 * 1024  # malloc is slow with more
_MOST_DESCRIPTORS = 253  # that Linux passes at once
_WORTH_A_NOTICE = 4 * MIB  # A smaller buffer goes back with the next request.

_calls: set[weakref.ref["LocalCall"]] = set()


class _Loan(weakref.ref[Rows]):
    """It is over once the array is dropped. Its callback must be one of Python's built-in methods,
    since a Ctrl-C that lands in any other is lost.
    """

    number: int


class LocalCall:
    def __init__(
        self,
        opened: socket.socket,
        hello: bytes,
        kind: Any,
        address: str,
        refused: Callable[[], None],
    ) -> None:
        """`refused` is called if the shard hangs up before its first word."""
        self._socket, self._kind, self._address, self._refused = opened, kind, address, refused
        self._unread = bytearray()
        self._descriptors: collections.deque[int] = collections.deque()
        self._buffers: dict[int, Mapping] = {}
        self._loans: dict[int, _Loan] = {}  # by their buffers' numbers
        self._over = collections.deque[_Loan]()
        self._notices = collections.deque([hello])  # to send before the next request
        self._backlog = collections.deque[Any]()  # what the socket had no room for
        self._sending = threading.Lock()
        self._wake = queue.SimpleQueue[bool | _Loan]()  # for the writer's thread. False ends it.
        self._errors: list[ReplayError] = []
        self._is_cancelled = False
        _calls.add(weakref.ref(self, _calls.discard))
        try:
            threading.Thread(target=self._write, name="replay send", daemon=True).start()
        except RuntimeError as error:
            opened.close()
            raise ReplayError(str(error)) from None

    def cancel(self) -> None:
        self._is_cancelled = True
        self._wake.put(False)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def fail(self, error: ReplayError) -> None:
        if not self._is_cancelled:
            self._errors.append(type(error)(*error.args))
            self.cancel()

    # Sending.

    def send(self, request: Frame) -> None:
        parts: list[Any] = [HEADER.pack(Kind.MESSAGE, 0, request.size), *parts_of(request)]
        if self._backlog or not self._sending.acquire(blocking=False):
            self._backlog += parts
            return self._wake.put(True)
        try:
            if self._notices or self._over:
                parts[0] = self._take_notices() + parts[0]
            try:
                at_once = int(socket.MSG_DONTWAIT) | int(socket.MSG_NOSIGNAL)
                sent = self._socket.sendmsg(parts[:MOST_BUFFERS], (), at_once)
            except OSError:  # It is full; or it is broken, which the reader finds out too.
                sent = 0
            if sent < len(parts[0]) + request.size:
                self._backlog += unsent(parts, sent)
                self._wake.put(True)
        finally:
            self._sending.release()

    def _take_notices(self) -> bytes:
        while self._over:
            self._give_back(self._loans.pop(self._over.popleft().number).number)
        return b"".join([self._notices.popleft() for _ in range(len(self._notices))])

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while cause := self._wake.get():
                if isinstance(cause, _Loan):
                    self._over.append(cause)
                with self._sending:
                    while self._backlog:
                        self._socket.sendall(self._backlog[0], socket.MSG_NOSIGNAL)
                        self._backlog.popleft()
                    if self._notices or self._over:
                        self._socket.sendall(self._take_notices(), socket.MSG_NOSIGNAL)

    # Receiving.

    def __iter__(self) -> Iterator[tuple[Any, list[Rows]]]:
        attachments: list[Rows] = []
        is_answered = False
        try:
            while True:
                kind, number, size = HEADER.unpack(self._read(HEADER.size))
                is_answered = True
                if kind == Kind.MESSAGE:
                    yield self._kind.FromString(self._message(number, size)), attachments
                    attachments = []
                elif kind == Kind.ATTACHMENT:
                    attachments.append(self._borrow(number, size) if number else self._rows(size))
                elif kind == Kind.LEND:
                    self._buffers[number] = self._map()
                elif kind == Kind.FORGET:
                    self._buffers.pop(number, None)
                elif number:
                    raise error_for(number, self._read(size).decode(), self._address)
                else:
                    return
        except ReplayError:
            raise
        except OSError as error:
            if self._errors:
                raise self._errors.pop() from None
            if not self._is_cancelled and is_answered:
                raise NoAnswerError(f"the local socket broke: {error}") from None
            if not self._is_cancelled:
                self._refused()
        finally:
            self.cancel()
            self._buffers = {}
            list(map(os.close, self._descriptors))
            with self._sending:  # or another file could get its number in the midst of a send
                self._socket.close()

    def _read(self, size: int) -> bytes:
        unread = self._unread
        while len(unread) < size:
            data, control, _, _ = self._socket.recvmsg(
                max(size - len(unread), _READ_BYTES),
                socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS),
                socket.MSG_CMSG_CLOEXEC,
            )
            for _, _, descriptors in control:
                self._descriptors += array.array("i", descriptors)
            if not data:
                raise ConnectionResetError("the shard has closed it")
            unread += data
        data = bytes(unread[:size])
        del unread[:size]
        return data

    def _rows(self, size: int) -> Rows:
        rows, start = recycled((size,)), self._read(min(size, len(self._unread)))
        rows.data[: len(start)] = start
        unfilled = rows.data[len(start) :]
        while unfilled:
            if not (count := self._socket.recv_into(unfilled, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the shard has closed it")
            unfilled = unfilled[count:]
        return rows

    def _map(self) -> Mapping:
        try:
            descriptor = self._descriptors.popleft()
            try:
                return Mapping.of(descriptor)
            finally:
                os.close(descriptor)
        except (IndexError, OSError):
            raise ReplayError(
                "this process has no descriptor or memory left to map a batch: raise `ulimit -n`, "
                "or pass transport='grpc'"
            ) from None

    def _message(self, number: int, size: int) -> bytes:
        if not number:
            return self._read(size)
        data = self._buffers[number][:size]
        self._give_back(number)
        if size >= _WORTH_A_NOTICE:
            self._wake.put(True)
        return data

    def _borrow(self, number: int, size: int) -> Rows:
        rows = np.frombuffer(self._buffers[number], np.uint8, size)
        loan = _Loan(rows, self._wake.put if size >= _WORTH_A_NOTICE else self._over.append)
        loan.number, self._loans[number] = number, loan
        return rows

    def _give_back(self, number: int) -> None:
        kind = Kind.RETURN
        if (mapping := self._buffers.get(number)) is None or not mapping.is_shared:
            kind = Kind.FORGET  # A forked child may still hold the batch, too.
            self._buffers.pop(number, None)
        self._notices.append(HEADER.pack(kind, number, 0))


def close_in_child() -> None:
    """Or a shard would not see the parent's streams end while the child lives."""
    for ref in _calls.copy():
        if call := ref():
            call._socket.close()
            call._buffers = {}
