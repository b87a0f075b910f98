"""The transport over gRPC."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import grpc

from replay_client.transport.connection import (
    LONGEST_PAUSE,
    Call,
    HandshakeError,
    NoAnswerError,
    error_for,
    response_type,
)
from replay_common.addresses import split_address
from replay_common.arrays import Rows
from replay_common.connection import SERVICE, Access, methods_of
from replay_common.errors import (
    ReplayError,
)
from replay_common.recycling import recycled
from replay_common.tls import handshake_fault, read_pems
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.attachments import ATTACHMENTS_KEY, read_piece
from replay_common.wire.framing import Frame
from replay_common.wire.versions import PROTOCOL

_NO_ANSWER = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,  # a connection that broke inside a message
    grpc.StatusCode.UNKNOWN,
}
ENDLESS = pb.AwaitWeightsRequest(newer_than=2**63 - 1)  # No shard ever answers it.
_LONGEST_TIMEOUT = 1e8  # seconds. A much longer one overflows in gRPC, and ends its call at once


class GrpcConnection:
    transport = "grpc"
    # The process that first used gRPC. Its threads outlive every channel, and a fork copies their
    # locks, so even closing all clients does not make a child safe.
    _first_pid: int | None = None

    def __init__(self, address: str, access: Access) -> None:
        GrpcConnection._first_pid = self._first_pid or os.getpid()
        if self._first_pid != os.getpid():
            raise ReplayError(
                "this process was forked after a client had connected, and gRPC can hang after "
                "that. Start it with multiprocessing.get_context('spawn') (for a DataLoader, "
                "multiprocessing_context='spawn'), or fork before any client's first call"
            )
        # With no scheme, a host named like one of gRPC's own ("unix", "dns") would be misread.
        target, options = f"dns:///{address}", access.channel_options
        if access.tls is None:
            self._channel = grpc.insecure_channel(target, options)
        else:
            credentials = grpc.ssl_channel_credentials(*read_pems(access.tls))
            self._channel = grpc.secure_channel(target, credentials, options)
        self._address, self._metadata = address, (*access.metadata, (ATTACHMENTS_KEY, "1"))
        self._methods = methods_of(self._channel)

    def described(self, reply: pb.DescribeResponse) -> None:
        pass

    def call(self, method: str, request: Any, timeout: float | None = None) -> Future[Any]:
        start, timeout = self._methods[method].future, timeout and min(timeout, _LONGEST_TIMEOUT)
        return self._future(self._start(start, request.SerializeToString(), timeout))

    def upload(self, method: str, requests: Iterator[bytes]) -> Future[Any]:
        return self._future(self._start(self._methods[method].future, requests))

    def download(self, method: str, request: Any) -> "_Responses":
        call = self._start(self._methods[method], request.SerializeToString())
        return _Responses(call, self._address)

    def stream(self, method: str, may_wait: bool = False) -> Call:
        start: Any = self._channel.stream_stream(f"/{SERVICE.full_name}/{method}")
        outgoing = queue.SimpleQueue[bytes | None]()
        responses = _Responses(self._start(start, iter(outgoing.get, None)), self._address)
        return _Call(response_type(method), outgoing, responses)

    def close(self) -> None:
        self._channel.close()

    def pause(self) -> Callable[[], None]:
        """gRPC polls each channel on a thread. If one is polling at a fork, gRPC skips its fork
        handlers, or they abort the child. So that thread waits out the fork in a callback.
        """
        caller = threading.get_ident()
        paused, resumed = queue.SimpleQueue[None](), queue.SimpleQueue[None]()

        def wait_for_fork(_: object) -> None:
            paused.put(None)
            if threading.get_ident() != caller:  # a call that has failed already calls back at once
                with contextlib.suppress(queue.Empty):
                    resumed.get(timeout=LONGEST_PAUSE)

        with contextlib.suppress(ReplayError, queue.Empty):  # closed meanwhile, or too busy
            call = self._start(self._methods["AwaitWeights"].future, ENDLESS.SerializeToString())
            call.add_done_callback(wait_for_fork)
            call.cancel()
            paused.get(timeout=LONGEST_PAUSE)
        return lambda: resumed.put(None)

    def _start(self, start: Any, request: object, timeout: float | None = None) -> Any:
        try:
            return start(request, timeout, self._metadata)
        except ValueError:
            raise ReplayError("the client was closed") from None
        except RuntimeError as error:  # no thread could be started
            raise ReplayError(str(error)) from None

    def _future(self, call: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def finish(call: Any) -> None:
            if not future.set_running_or_notify_cancel():
                return
            if call.code() == grpc.StatusCode.OK:
                future.set_result(call.result())
            else:
                future.set_exception(_error_of(call, self._address))

        future.add_done_callback(lambda _: call.cancel())  # harmless once the call has ended
        call.add_done_callback(finish)
        return future


class _Responses:
    def __init__(self, call: Any, address: str) -> None:
        self._call, self._address = call, address

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._call
            return
        except ValueError:
            raise ReplayError("the client was closed") from None
        except grpc.RpcError as error:
            # The error is the call itself, which its traceback would keep alive until exit.
            # Freed then, it waits for ever for a lock that a stopped gRPC thread may hold.
            error.__traceback__ = None
        if not self._call.cancelled():
            raise _error_of(self._call, self._address)

    def cancel(self) -> None:
        self._call.cancel()


class _Call:
    def __init__(
        self, kind: Any, outgoing: queue.SimpleQueue[bytes | None], responses: _Responses
    ) -> None:
        self._kind, self._outgoing, self._responses = kind, outgoing, responses

    def send(self, request: Frame) -> None:
        self._outgoing.put(b"".join(request.buffers))

    def __iter__(self) -> Iterator[tuple[Any, list[Rows]]]:
        attachments: list[Rows] = []
        unfilled = memoryview(b"")  # of the last one
        try:
            for raw in self._responses:
                if self._kind is not pb.SampleResponse or (piece := read_piece(raw)) is None:
                    yield self._kind.FromString(raw), attachments
                    attachments = []
                    continue
                size, data = piece
                if not unfilled:
                    attachments.append(recycled((size,)))
                    unfilled = attachments[-1].data
                unfilled[: len(data)] = data
                unfilled = unfilled[len(data) :] or memoryview(b"")
        finally:
            self._outgoing.put(None)

    def cancel(self) -> None:
        self._responses.cancel()


def _error_of(call: Any, address: str) -> ReplayError:
    code, details = call.code(), call.details() or ""
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return ReplayError(
            f"{address} is no replay server, or speaks an earlier version of the "
            f"protocol than this client's {PROTOCOL}: {details}"
        )
    if code not in _NO_ANSWER:
        return error_for(code.value[0], details, address)
    if fault := handshake_fault(details, split_address(address)[0]):
        return HandshakeError(fault)
    return NoAnswerError(details.rpartition("last error: ")[2])
