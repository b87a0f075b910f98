"""The connection to one shard, and whether it is up."""

import logging
import threading
import time
from typing import Any

import grpc

from replay_common.addresses import split_address
from replay_common.connection import Access, methods_of
from replay_common.errors import InvalidInputError, ReplayError, UnauthorizedError
from replay_common.tls import handshake_fault, read_pems
from replay_common.wire.versions import PROTOCOL

log = logging.getLogger("replay_client")

_SILENCE = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,  # a connection that broke inside a message
    grpc.StatusCode.UNKNOWN,
}


class Shard:
    def __init__(self, address: str, access: Access) -> None:
        self.address, self.index = address, -1
        self.down_since: float | None = None
        self.last_error = ""
        self.metadata = access.metadata
        # With no scheme, a host named like one of gRPC's own ("unix", "dns") would be misread.
        target, options = f"dns:///{address}", access.channel_options
        if access.tls is None:
            self._channel = grpc.insecure_channel(target, options)
        else:
            self._channel = grpc.secure_channel(
                target, grpc.ssl_channel_credentials(*read_pems(access.tls)), options
            )
        self.methods = methods_of(self._channel)
        self.open_streams: set[Any] = set()
        self._losing = threading.Lock()  # its streams all break at once, and only one may warn
        self._closed = False

    def __str__(self) -> str:
        return f"shard {self.index} at {self.address}"

    @property
    def up(self) -> bool:
        return self.down_since is None

    def call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        """Starts a unary call, and returns its future."""
        try:
            return self.methods[method].future(request.SerializeToString(), timeout, self.metadata)
        except ValueError:
            raise ReplayError("the client was closed") from None

    def heard(self) -> None:
        if self.down_since is not None:
            self.down_since = None
            log.info("%s is back", self)

    def failed(self, error: Any) -> ReplayError | None:
        """Notes a call's failure. Returns the error to raise, unless it was only silence."""
        code, details = error.code(), error.details() or ""
        if code == grpc.StatusCode.UNAUTHENTICATED:
            return UnauthorizedError(f"{self.address}: {details}")
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidInputError(details)
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return ReplayError(
                f"{self.address} is no replay server, or speaks an earlier version of the "
                f"protocol than this client's {PROTOCOL}: {details}"
            )
        if code not in _SILENCE:
            return ReplayError(f"{self.address}: {details}")
        fault = handshake_fault(details, split_address(self.address)[0])
        if fault and self.index < 0:  # later on, the other shards can stand in for this one
            return UnauthorizedError(f"TLS with {self.address} failed: {fault}")
        self.lost(fault or details.rpartition("last error: ")[2])
        return None

    def lost(self, why: str) -> None:
        self.last_error = why
        with self._losing:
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
        self._channel.close()
