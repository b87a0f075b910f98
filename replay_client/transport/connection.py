"""What a transport must offer."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

from replay_common.errors import UnavailableError

LONGEST_PAUSE = 2.0  # seconds that a fork waits for a connection to pause, and the reverse


class NoAnswerError(UnavailableError):
    """The shard was not reached, or was lost during the call. Trying again may help."""


class HandshakeError(NoAnswerError):
    """The shard was reached, but TLS failed."""


class Responses(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def cancel(self) -> None:
        """Ends the iteration without an error. Any thread may call it."""


class Connection(Protocol):
    """To one shard. Methods and messages are those of replay.proto; `bytes` are serialized ones.

    Whatever fails, at once or later, fails with a `ReplayError`.
    """

    def call(self, method: str, request: Any, timeout: float | None = None) -> Future[Any]:
        """Cancelling the future cancels the call."""

    def upload(self, method: str, requests: Iterator[bytes]) -> Future[Any]: ...
    def download(self, method: str, request: Any) -> Responses: ...
    def stream(self, method: str, requests: Iterator[bytes]) -> Responses: ...
    def close(self) -> None: ...

    def pause(self) -> Callable[[], None]:
        """Makes it safe for the process to fork, until the result is called."""
