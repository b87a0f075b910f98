"""Where a client finds a shard that runs in its own process."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from replay_common.addresses import split_address
from replay_common.arrays import Rows

HOST = "in-process"  # of such a shard's address, whose port tells it from the process's others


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


def is_inline(address: str) -> bool:
    return split_address(address)[0] == HOST
