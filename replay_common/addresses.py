"""Addresses, as HOST:PORT."""

import re
from collections.abc import Sequence

from replay_common.errors import InvalidInputError

DEFAULT_PORT = 7531
_ADDRESS = re.compile(
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.%\w]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?"
)


def split_address(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
    port = int(found["port"] or DEFAULT_PORT) if found else 0
    if not found or not 0 < port < 65536:
        raise InvalidInputError(
            f"an address is HOST:PORT, such as 'localhost:7531' or '[::1]:7531'; got {address!r}"
        )
    return found["ipv6"] or found["host"], port


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_addresses(given: str | Sequence[str]) -> list[str]:
    """From a list, or from text with commas between them."""
    if isinstance(given, str):
        given = [part for part in given.split(",") if part.strip()]
    if not isinstance(given, Sequence) or not given:
        raise InvalidInputError(f"expected one or more addresses, as HOST:PORT; got {given!r}")
    return [join_address(*split_address(address)) for address in given]
