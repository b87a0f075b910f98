"""The transport for a shard that may be on this host: streams take its Unix socket if they can."""

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from replay_client.transport.connection import Call, NoAnswerError, response_type
from replay_client.transport.grpc import ENDLESS, GrpcConnection
from replay_client.transport.local_call import LocalCall
from replay_common.connection import Access
from replay_common.errors import ReplayError
from replay_common.limits import MIB
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame
from replay_common.wire.local import HELLO, METHODS, peer_of, socket_address

_SEND_BYTES = 2 * MIB  # Linux doubles it, within its limit. Then a usual request goes at once.
_DESCRIBE_TIMEOUT = 5.0  # seconds


class LocalConnection(GrpcConnection):
    """All else stays with gRPC, whose pings also show up a shard that is frozen."""

    def __init__(self, address: str, access: Access) -> None:
        super().__init__(address, access)
        self._directory = Path(access.socket_dir).expanduser() if access.socket_dir else None
        self._door: pb.Door | None = None  # while it is known, and can be reached
        self._is_known = False
        self._watch: Future[Any] | None = None  # a call that ends only when the shard is lost
        self._calls: weakref.WeakSet[LocalCall] = weakref.WeakSet()
        self._lock = threading.RLock()

    def described(self, reply: pb.DescribeResponse) -> None:
        door = pb.Door.FromString(reply.door.SerializeToString())
        if opened := self._connect(door):
            opened.close()
        self._door, self._is_known = door if opened else None, True
        self.transport = "local" if opened else "grpc"

    def stream(self, method: str, may_wait: bool = False) -> Call:
        if not self._is_known:
            if not may_wait:
                return _Ended(None)
            asking = self.call("Describe", pb.DescribeRequest(), _DESCRIBE_TIMEOUT)
            if (error := asking.exception()) is not None:
                return _Ended(error)
            self.described(asking.result())
        if (door := self._door) is None:
            return super().stream(method)
        if (opened := self._connect(door)) is None:  # The shard may have restarted.
            self._is_known = False
            return _Ended(None)
        hello = HELLO.pack(door.ticket, METHODS.index(method))
        call = LocalCall(
            opened, hello, response_type(method), self._address, lambda: self._refused(door)
        )
        with self._lock:
            self._calls.add(call)
            if self._watch is None:
                self._watch = self.call("AwaitWeights", ENDLESS)
                self._watch.add_done_callback(self._lost)
        return call

    def _refused(self, door: pb.Door) -> None:
        """The shard has closed a connection unanswered, as one does that has too many."""
        if self._door is door:
            self._door, self.transport = None, "grpc"

    def _lost(self, watch: Future[Any]) -> None:
        error = watch.exception()
        with self._lock:
            calls, self._watch, self._is_known = list(self._calls), None, False
        for call in calls:
            call.fail(error if isinstance(error, ReplayError) else NoAnswerError("it has stopped"))

    def _connect(self, door: pb.Door) -> socket.socket | None:
        if not hasattr(socket, "SO_PEERCRED"):  # as on macOS and Windows
            return None
        if not door.name or "/" in door.name or (door.in_directory and not self._directory):
            return None
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError):
            opened = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BYTES)
            opened.setblocking(False)  # or a frozen shard's full backlog would hold the caller
            with socket_address(door.name, self._directory if door.in_directory else None) as path:
                opened.connect(path)
            # Any user can take a name that is in no directory, and pose as a shard of another host.
            if not door.in_directory and peer_of(opened).user not in (0, os.geteuid()):
                return None
            opened.setblocking(True)
            on_failure.pop_all()
            return opened
        return None


class _Ended:
    def __init__(self, error: BaseException | None) -> None:
        self._errors = [error] if error else []

    def send(self, request: Frame) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        if self._errors:
            raise self._errors.pop()  # or its traceback would hold it in a cycle
        return iter(())

    def cancel(self) -> None:
        pass
