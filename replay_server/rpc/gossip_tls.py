"""TLS between the shards of one host, which all show the same certificate.

They dial each other on loopback, but their certificate is usually for the host's public name, and
its authority is given only to clients. So each expects of the others what it would show itself.
"""

import contextlib
import dataclasses
import ipaddress
import ssl
from typing import Any

from replay_common.tls import TLS


def trust_own_certificate(tls: TLS, host: str) -> tuple[TLS, list[tuple[str, str]]]:
    """The settings and the channel options with which to dial a shard at `host`."""
    names = _names_in_certificate(tls)
    options = [("grpc.ssl_target_name_override", names[0])] if names and host not in names else []
    return dataclasses.replace(tls, ca=tls.ca or tls.cert), options


def _names_in_certificate(tls: TLS) -> list[str]:
    certificate = _parsed_certificate(tls)
    alternatives = certificate.get("subjectAltName", ())
    subject = [pair for part in certificate.get("subject", ()) for pair in part]
    return [
        # gRPC compares addresses as text, and `ssl` spells ::1 as 0:0:0:0:0:0:0:1.
        str(ipaddress.ip_address(name.strip())) if kind == "IP Address" else name
        for kind, name in alternatives or subject
        if kind in ("DNS", "IP Address", "commonName")
    ]


def _parsed_certificate(tls: TLS) -> dict[str, Any]:
    """Empty if it is not valid. `ssl` parses only what it has met in a handshake, so hold one."""
    assert tls.cert is not None
    showing = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    showing.load_cert_chain(tls.cert, tls.key)
    looking = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    looking.load_verify_locations(tls.cert)
    looking.check_hostname = False
    looking.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = looking.wrap_bio(back, there), showing.wrap_bio(there, back, server_side=True)
    try:
        for side in (client, server, client, server, client):
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError:
        return {}
    return dict(client.getpeercert() or {})
