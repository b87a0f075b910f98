"""How long one call may wait, and what it says meanwhile."""

import math
import time
from collections.abc import Callable, Sequence

from replay_client.session.shard import Shard, log
from replay_common.errors import ReplayError, ReplayTimeoutError, UnavailableError
from replay_common.limits import real_number

LOG_EVERY = 30.0
_TICK = 0.1  # waits are woken by events; this only bounds how late they see a clock run out
_ANSWER_GRACE = 2.0


class Deadline:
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
        self.abandoned = False  # the caller was interrupted: whatever works for it is to stop

    @property
    def waited(self) -> float:
        return time.monotonic() - self._start

    @property
    def tick(self) -> float:
        """How long to sleep before the next check."""
        return min(max(self._timeout - self.waited, 0.005), _TICK)

    def abandon(self) -> None:
        self.abandoned = True

    def check(self, reason: str | Callable[[], str], *, answer_due: bool = False) -> None:
        """Call this while waiting. If only an `answer_due`, a short timeout lets it arrive."""
        if self.abandoned or self._stopped():
            raise ReplayError("the client was closed")
        expired = self.waited >= self._timeout + _ANSWER_GRACE * answer_due
        if isinstance(reason, str) and not answer_due:
            self.reason = reason
        if expired or time.monotonic() - self._logged >= LOG_EVERY:
            text = reason if isinstance(reason, str) else reason()
            if expired:
                raise ReplayTimeoutError(f"timed out after {self._timeout:g} s: {text}")
            self._logged = time.monotonic()
            log.warning("waiting for %.0f s: %s", self.waited, text)

    def check_silent(self, shards: Sequence[Shard], consequence: str = "") -> None:
        """Call this while the call can't go on without one of these shards."""
        times = [shard.down_since for shard in shards]
        if None in times:
            return
        silent = time.monotonic() - max(self._start, *filter(None, times))
        who = ", ".join(map(str, shards[:8]))
        why = f"{consequence} ({shards[0].last_error})"
        if silent >= self.connect_timeout:
            raise UnavailableError(f"no answer from {who} for {self.connect_timeout:g} s{why}")
        self.check(f"no answer from {who}{why}")
