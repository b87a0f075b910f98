"""The connection to one shard, and whether it is up."""

import logging
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import grpc

from replay_client.cluster.addresses import split_address
from replay_client.cluster.tls import TLS, channel_credentials, handshake_fault
from replay_client.errors import InvalidInputError, ReplayError, UnauthorizedError
from replay_client.wire import replay_pb2 as pb
from replay_client.wire.versions import PROTOCOL, PROTOCOL_KEY

log = logging.getLogger("replay_client")

SERVICE = pb.DESCRIPTOR.services_by_name["Replay"]
_SILENCE = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,  # a connection that broke inside a message
    grpc.StatusCode.UNKNOWN,
}


@dataclass(frozen=True)
class Access:
    token: str | None = field(repr=False)
    tls: TLS | None
    connect_timeout: float

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        token = (("authorization", f"Bearer {self.token}"),) if self.token else ()
        return ((PROTOCOL_KEY, str(PROTOCOL)), *token)

    @property
    def channel_options(self) -> list[tuple[str, int]]:
        # gRPC answers pings on threads of its own, so a busy shard is not taken for a dead one.
        ping_ms = int(1000 * min(max(self.connect_timeout / 4, 1), 5))
        return [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),  # or even loopback would go to http_proxy
            ("grpc.use_local_subchannel_pool", 1),  # or a new client would inherit a back-off
            ("grpc.enable_retries", 0),  # streams resend by sequence number instead
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.dns_min_time_between_resolutions_ms", 1000),  # a pod comes back at a new address
            ("grpc.keepalive_time_ms", ping_ms),
            ("grpc.keepalive_timeout_ms", 2 * ping_ms),
            ("grpc.http2.ping_timeout_ms", 2 * ping_ms),
            ("grpc.http2.max_pings_without_data", 0),
        ]


def check_token(token: str | None) -> str | None:
    """Without the byte order mark and the line ending that a file often leaves on it."""
    if token is None:
        return None
    text = token.removeprefix("\ufeff").strip() if isinstance(token, str) else ""
    if not (0 < len(text) <= 4096 and text.isascii() and text.isprintable()):
        raise InvalidInputError("a token is one line of 1 to 4,096 printable ASCII characters")
    return text


def methods_of(channel: Any) -> dict[str, Any]:
    """The service's calls by name. They take requests that are serialized already."""
    methods = {}
    for method in SERVICE.methods:
        streams = [method.client_streaming, method.server_streaming]
        kind = "_".join("stream" if streaming else "unary" for streaming in streams)
        methods[method.name] = getattr(channel, kind)(
            f"/{SERVICE.full_name}/{method.name}",
            response_deserializer=getattr(pb, method.output_type.name).FromString,
        )
    return methods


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
            self._channel = grpc.secure_channel(target, channel_credentials(access.tls), options)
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
