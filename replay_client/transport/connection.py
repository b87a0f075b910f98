"""What a transport must offer."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

from replay_common.arrays import Rows
from replay_common.connection import SERVICE
from replay_common.errors import (
    InvalidInputError,
    ReplayError,
    TableDroppedError,
    UnauthorizedError,
    UnavailableError,
)
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame

LONGEST_PAUSE = 2.0  # seconds that a fork waits for a connection to pause, and the reverse


class NoAnswerError(UnavailableError):
    """The shard was not reached, or was lost during the call. Trying again may help."""


class HandshakeError(NoAnswerError):
    """The shard was reached, but TLS failed."""


_ERRORS = {3: InvalidInputError, 5: TableDroppedError, 14: NoAnswerError}  # by gRPC's status
_UNAUTHENTICATED = 16


def error_for(status: int, reason: str, address: str) -> ReplayError:
    """For a call that a shard has ended with this status, whatever the transport."""
    if status in _ERRORS:
        return _ERRORS[status](reason)
    return (UnauthorizedError if status == _UNAUTHENTICATED else ReplayError)(
        f"{address}: {reason}"
    )


def response_type(method: str) -> Any:
    return getattr(pb, SERVICE.methods_by_name[method].output_type.name)


class Responses(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def cancel(self) -> None:
        """Ends the iteration without an error. Any thread may call it."""


class Call(Protocol):
    """A stream both ways. One thread iterates, and one at a time sends."""

    def send(self, request: Frame) -> None:
        """Never blocks. What can't be sent is lost, and the iteration then ends."""

    def __iter__(self) -> Iterator[tuple[Any, list[Rows]]]:
        """Each response, with its attachments."""

    def cancel(self) -> None:
        """As for `Responses`."""


class Connection(Protocol):
    """To one shard. Methods and messages are those of replay.proto; `bytes` are serialized ones.

    Whatever fails, at once or later, fails with a `ReplayError`.
    """

    transport: str  # that its streams take

    def described(self, reply: pb.DescribeResponse) -> None:
        """Call this with the shard's answer at first contact."""

    def call(self, method: str, request: Any, timeout: float | None = None) -> Future[Any]:
        """Cancelling the future cancels the call."""

    def upload(self, method: str, requests: Iterator[bytes]) -> Future[Any]: ...
    def download(self, method: str, request: Any) -> Responses: ...
    def close(self) -> None: ...

    def stream(self, method: str, may_wait: bool) -> Call:
        """Unless it `may_wait` to find the best way, the call may end at once: try again."""

    def pause(self) -> Callable[[], None]:
        """Makes it safe for the process to fork, until the result is called."""
