"""How long one call may wait, and what it logs meanwhile."""

import math
import time
from collections.abc import Callable, Sequence

from replay_client.session.shard import Shard, log
from replay_common.errors import ReplayError, ReplayTimeoutError, UnavailableError
from replay_common.limits import real_number

LOG_EVERY = 30.0  # seconds
_CHECK_EVERY = 0.1  # seconds. Events end waits, so this only bounds how late a timeout is noticed
_SHORTEST_SLEEP = 0.005
_ANSWER_GRACE = 2.0  # seconds past the timeout for an answer that is on its way
MOST_NAMED = 8  # shards in one message


class Deadline:
    """A wait ends with an error at `timeout`, or once `stopped`. Unless `quiet`, it logs why."""

    def __init__(
        self,
        timeout: float | None,
        connect_timeout: float,
        stopped: Callable[[], bool],
        quiet: bool = False,
    ) -> None:
        self._timeout = math.inf if timeout is None else real_number("timeout", timeout, 0)
        self.connect_timeout, self._stopped = connect_timeout, stopped
        self._start = time.monotonic()
        self._logged = math.inf if quiet else self._start
        self.reason = ""  # why the call last had to wait for more than an answer
        self.abandoned = False  # the caller was interrupted: threads that work for it must stop

    @property
    def waited(self) -> float:
        return time.monotonic() - self._start

    @property
    def remaining(self) -> float | None:
        return None if self._timeout == math.inf else max(self._timeout - self.waited, 0)

    @property
    def interval(self) -> float:
        """How long to sleep before the next check."""
        return min(max(self._timeout - self.waited, _SHORTEST_SLEEP), _CHECK_EVERY)

    def check(self, reason: str | Callable[[], str], *, answer_due: bool = False) -> None:
        """Call this while waiting. It raises if the wait must end.

        `answer_due` says that only a shard's answer is missing, which even `timeout=0` waits for.
        """
        if self.abandoned or self._stopped():
            raise ReplayError("the client was closed")
        expired = self.waited >= self._timeout + (_ANSWER_GRACE if answer_due else 0)
        if isinstance(reason, str) and not answer_due:
            self.reason = reason
        if expired or time.monotonic() - self._logged >= LOG_EVERY:
            text = reason if isinstance(reason, str) else reason()
            if expired:
                raise self.timed_out(text)
            self._logged = time.monotonic()
            log.warning("waiting for %.0f s: %s", self.waited, text)

    def timed_out(self, reason: str) -> ReplayTimeoutError:
        return ReplayTimeoutError(f"timed out after {self._timeout:g} s: {reason}")

    def check_silent(self, shards: Sequence[Shard], consequence: str = "") -> None:
        """Call this while the call can't go on without one of these shards."""
        times = [shard.down_since for shard in shards]
        if None in times:
            return
        silent = time.monotonic() - max(self._start, *filter(None, times))
        who = ", ".join(map(str, shards[:MOST_NAMED]))
        why = f"{consequence} ({shards[0].last_error})"
        if silent >= self.connect_timeout:
            raise UnavailableError(f"no answer from {who} for {self.connect_timeout:g} s{why}")
        self.check(f"no answer from {who}{why}")
