"""What goes over a shard's Unix socket. docs/protocol.md describes it."""

import contextlib
import enum
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

METHODS = "Insert", "Sample", "Queue"
TICKET_BYTES = 16
HELLO = struct.Struct(f"<{TICKET_BYTES}sI")  # the ticket, and the method's place in METHODS
HEADER = struct.Struct("<IIQ")  # a kind, a number, and a size
MOST_BUFFERS = 1024  # in one call of sendmsg


class Kind(enum.IntEnum):
    # The number of these two is the buffer that holds their bytes. With 0, the bytes follow.
    MESSAGE = 1
    ATTACHMENT = 2
    # The number of the next three is a buffer's.
    LEND = 3  # from the shard, with the buffer's descriptor
    RETURN = 4  # from the client: the shard may write to it again
    FORGET = 5  # from either: it is never used again
    END = 6  # from the shard. Its number is a gRPC status, and the reason follows.


class Peer(NamedTuple):
    process: int
    user: int
    group: int


def peer_of(connection: socket.socket) -> Peer:
    return Peer(
        *struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    )


def unsent(parts: list[Any], sent: int) -> list[Any]:
    """What is left of these buffers of bytes, once so many have been sent."""
    for at, part in enumerate(parts):
        if sent < len(part):
            return [memoryview(part)[sent:], *parts[at + 1 :]]
        sent -= len(part)
    return []


@contextlib.contextmanager
def socket_address(name: str, directory: Path | None) -> Iterator[str]:
    """Good within the block. A socket's path ends at 107 bytes, which a directory's may pass."""
    if directory is None:
        yield f"\0{name}"
        return
    descriptor = os.open(directory, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)
