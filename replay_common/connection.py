"""What it takes to call a shard, for clients and for other shards alike."""

from dataclasses import dataclass, field
from typing import Any

from replay_common.errors import InvalidInputError
from replay_common.tls import TLS
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.versions import PROTOCOL, PROTOCOL_KEY

SERVICE = pb.DESCRIPTOR.services_by_name["Replay"]


@dataclass(frozen=True)
class Access:
    token: str | None = field(repr=False)
    tls: TLS | None
    connect_timeout: float
    transport: str = "auto"
    socket_dir: str | None = None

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
