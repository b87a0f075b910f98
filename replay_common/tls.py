"""TLS settings, for clients and shards alike, and what their usual mistakes look like."""

import base64
import codecs
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from replay_common.errors import InvalidInputError

File = str | os.PathLike[str]

# gRPC tells a failed handshake by its text alone, which differs between versions. First match wins.
_WRONG_NAME = "its certificate is not for {host!r}: use a name that it lists, or reissue it"
_HANDSHAKE_FAULTS = {
    "WRONG_VERSION_NUMBER": "it doesn't speak TLS: turn TLS on there, or off here",
    "certificate has expired": "its certificate has expired",
    "CERTIFICATE_VERIFY_FAILED": (
        "its certificate has expired, or its authority is not trusted here: "
        "name that with TLS(ca=...), --tls-ca or REPLAY_TLS_CA"
    ),
    "Hostname Verification Check failed": _WRONG_NAME,
    "is not in peer certificate": _WRONG_NAME,
}
_HANG_UPS = ("Socket closed", "Connection reset", "Broken pipe")

# Types of key, by the object identifier that stands in the key's file.
_KEY_TYPES = {
    "06092a864886f70d010101": "RSA",
    "06082a8648ce3d030107": "P-256",
    "06052b81040022": "P-384",
    "06052b81040023": "P-521",
    "06092a864886f70d01010a": "RSA-PSS",
    "06032b6570": "Ed25519",
    "06032b6571": "Ed448",
}
_USABLE_KEY_TYPES = ("RSA", "P-256", "P-384")  # gRPC's handshake offers no others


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
        for role, file in (("ca", self.ca), ("cert", self.cert), ("key", self.key)):
            # The value is not shown, since it may be a private key.
            if not isinstance(file, str | os.PathLike | None) or "-----BEGIN" in str(file):
                raise InvalidInputError(f"TLS {role} must be a file's path, not its contents")
        if (self.cert is None) != (self.key is None):
            raise InvalidInputError("TLS needs cert and key together")
        if self.mutual and self.ca is None:
            raise InvalidInputError("mutual TLS needs ca, to check the clients' certificates")


def tls_from_environment() -> TLS | None:
    ca, cert, key = (os.environ.get(f"REPLAY_TLS_{n}") or None for n in ("CA", "CERT", "KEY"))
    return TLS(ca=ca, cert=cert, key=key) if ca or cert or key else None


def read_pems(tls: TLS) -> tuple[bytes | None, bytes | None, bytes | None]:
    """`ca`, `key` and `cert`. gRPC would meet a bad file with no more than a failed handshake."""
    ca = _read_pem("ca", tls.ca, "certificate")
    cert = _read_pem("cert", tls.cert, "certificate")
    key = _read_pem("key", tls.key, "private key")
    if key is not None and b"ENCRYPTED" in key:
        raise InvalidInputError(f"TLS key {tls.key} is encrypted: save it without a passphrase")
    context, files = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), f"ca {tls.ca}"
    try:
        if tls.ca is not None:
            context.load_verify_locations(tls.ca)
        if tls.cert is not None:
            files = f"cert {tls.cert} with key {tls.key}"
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise InvalidInputError(f"can't use TLS {files}: damaged or mismatched ({error})") from None
    if key is not None and (key_type := _key_type(key)) not in _USABLE_KEY_TYPES:
        raise InvalidInputError(
            f"TLS key {tls.key} is {key_type}, which gRPC can't use: issue the certificate for a "
            f"key of one of the types {', '.join(_USABLE_KEY_TYPES)}"
        )
    return ca, key, cert


def _key_type(pem: bytes) -> str:
    if b"BEGIN RSA PRIVATE KEY" in pem:  # this older form has no identifier
        return "RSA"
    body = re.search(rb"PRIVATE KEY-----([^-]*)", pem)
    der = base64.b64decode(body[1]) if body else b""
    types = (name for identifier, name in _KEY_TYPES.items() if bytes.fromhex(identifier) in der)
    return next(types, "of an unusual type or curve")


def _read_pem(role: str, file: File | None, content: str) -> bytes | None:
    if file is None:
        return None
    try:
        pem = Path(file).read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InvalidInputError(f"can't read TLS {role} {file}: {error.strerror}") from None
    if f"{content.upper()}-----".encode() not in pem:
        hint = "are the files swapped?" if b"-----BEGIN" in pem else "it must be PEM"
        raise InvalidInputError(f"TLS {role} {file} holds no {content}: {hint}")
    return pem


def handshake_fault(details: str, host: str) -> str | None:
    """What is wrong with the other side's TLS, if that is why gRPC could not connect."""
    faults = (fault for sign, fault in _HANDSHAKE_FAULTS.items() if sign in details)
    return next((fault.format(host=host) for fault in faults), None)


def hang_up_advice(details: str, tls: TLS | None) -> str | None:
    """A server that dislikes our TLS just hangs up. So does a proxy, so this is only a guess."""
    if not any(sign in details for sign in _HANG_UPS):
        return None
    if tls is None:
        return "it hangs up. If it uses TLS, pass tls=TLS(...) or --tls-ca, or set REPLAY_TLS_CA"
    if tls.cert is None:
        return "it hangs up. If it uses mutual TLS, give this side a cert and a key"
    return f"it hangs up. If it uses mutual TLS, {tls.cert} must be current and signed by its ca"
