"""Where a client finds a shard that runs in its own process."""

import re
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from replay_common.addresses import split_address
from replay_common.arrays import Rows

_HOST = re.compile(r"in-process-[0-9a-f]{16}")


class InlineCall(Protocol):
    ended: Future[tuple[int, str]]  # with a gRPC status and its reason. Cancel it to end the call.

    def put(self, request: bytes | None) -> None:
        """None ends the requests."""


class InlineShard(Protocol):
    def open(
        self, method: str, token: str | None, receive: Callable[[Any, list[Rows]], None]
    ) -> InlineCall:
        """`receive` gets each response, serialized or not, with its attachments."""


shards: dict[str, InlineShard] = {}  # by address


def new_address() -> str:
    """Random, so that a client that is sent to another process finds none of its shards by it."""
    return f"in-process-{secrets.token_hex(8)}:1"


def is_inline(address: str) -> bool:
    return _HOST.fullmatch(split_address(address)[0]) is not None
