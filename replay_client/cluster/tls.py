"""TLS settings, for clients and shards alike."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from replay_client.errors import InvalidInputError

File = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class TLS:
    """Paths of PEM files.

    `ca` vouches for the other side; without it, the usual public authorities do. `cert` and `key`
    prove this side: a server always needs them, and a client does where the server is `mutual`.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    mutual: bool = False

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidInputError("TLS needs cert and key together")
        if self.mutual and self.ca is None:
            raise InvalidInputError("mutual TLS needs ca, to check the clients' certificates")


def tls_from_environment() -> TLS | None:
    ca, cert, key = (os.environ.get(f"REPLAY_TLS_{n}") or None for n in ("CA", "CERT", "KEY"))
    return TLS(ca=ca, cert=cert, key=key) if ca or cert or key else None


def read_pems(tls: TLS) -> tuple[bytes | None, bytes | None, bytes | None]:
    """`ca`, `key` and `cert`. gRPC would meet a bad file with no more than a failed handshake."""
    context, files = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), f"ca {tls.ca}"
    try:
        if tls.ca is not None:
            context.load_verify_locations(tls.ca)
        if tls.cert is not None:
            files = f"cert {tls.cert} with key {tls.key}"
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise InvalidInputError(
            f"can't use TLS {files}: {error}. Files must be PEM, and a key unencrypted"
        ) from None
    ca, key, cert = (
        None if f is None else Path(f).read_bytes() for f in (tls.ca, tls.key, tls.cert)
    )
    return ca, key, cert


def channel_credentials(tls: TLS) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(*read_pems(tls))
