"""Renews a client's leases in the background, and releases those that it lets go of."""

import secrets
import time
import weakref
from collections.abc import Iterable

from replay_client.queues.calls import Call, Calls
from replay_client.session.deadline import Deadline
from replay_client.session.worker import LONGEST_TICK
from replay_common.leases import Ack, Take
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import serialized
from replay_common.wire.queues import write_ack, write_take

_RENEWALS_PER_LEASE = 4


class Claim:
    """A take, and then the lease that it gets. Once nothing refers to it, it is released.

    So however a caller is interrupted, no lease is renewed that nobody can acknowledge.
    """

    taking: Call

    def __init__(self, take: Take, timeout: float | None) -> None:
        self.name, self.take, self.timeout = secrets.randbits(63) + 1, take, timeout
        self.made = time.monotonic()


class Claims:
    """Callers and the worker share its sets and dicts, and change each in one step."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._worker = calls, calls.session.worker
        self._open: dict[int, weakref.ref[Claim]] = {}
        self._acks: dict[int, Call] = {}  # the last for each lease, until its caller has the answer
        self._to_release: set[int] = set()
        self._notice: Call | None = None  # the last request that renewed or released
        self._released: set[int] = set()  # by requests that may be unanswered
        self._renew_at = 0.0

    def take(self, take: Take, timeout: float | None, after: Claim | None = None) -> Claim:
        claim = Claim(take, timeout)
        name, before = claim.name, after.taking if after else None
        self._open[name] = weakref.ref(claim, lambda _: self.release([name]))
        # What was released must be back in line first, and another stream may be slower.
        released = self._releasable() | self._released.copy()
        request = pb.QueueRequest(
            take=write_take(take, self._calls.spec, name, timeout), release=released
        )
        claim.taking = call = Call(self._calls.shard, request.SerializeToString())
        self._worker.start(lambda: self._calls.send(call, before))
        self._worker.wake()
        return claim

    def has_lapsed(self, claim: Claim) -> bool:
        """For a take that was granted. Only the shard knows, once it is old enough to have."""
        if time.monotonic() - claim.made < self._calls.spec.lease:
            return False
        return bool(self._calls.ask(pb.QueueRequest(renew=[claim.name])).not_open)

    def ack(self, ack: Ack) -> None:
        """Sends it, for `ack_answer` to wait for."""
        request = pb.QueueRequest()
        call = Call(
            self._calls.shard, serialized(request, write_ack(request.ACK_FIELD_NUMBER, ack))
        )

        def send() -> None:
            self._acks[ack.lease] = call
            self._calls.send(call)

        self._worker.start(send)
        self._acks[ack.lease] = call  # here too, since the job may not have run yet

    def ack_answer(self, name: int) -> pb.QueueResponse | None:
        """Waits for the answer to the lease's last ack. None if that was had already."""
        if (call := self._acks.get(name)) is None:
            return None
        return call.wait(self._calls.session.deadline())

    def ack_seen(self, name: int, is_over: bool) -> None:
        if is_over:
            self._open.pop(name, None)
        self._acks.pop(name, None)

    def release(self, names: Iterable[int]) -> None:
        """Neither waits nor takes a lock, so a finalizer may call it."""
        if held := [name for name in names if name in self._open]:
            self._to_release.update(held)
            for name in held:
                self._open.pop(name, None)
            self._worker.post(self._send_releases)

    def wait_for_releases(self, deadline: Deadline) -> None:
        """Not for a shard that is down: if it never hears of them, the leases lapse."""
        for name in self._to_release.copy():
            if ack := self._acks.get(name):
                ack.wait_while_up(deadline)
        self._worker.run(self._send_releases)
        if self._notice is not None:
            self._notice.wait_while_up(deadline)

    def close(self, deadline: Deadline) -> None:
        self.release(self._open.copy())
        self.wait_for_releases(deadline)

    def tick(self) -> bool:
        now, is_quiet = time.monotonic(), self._notice is None or self._notice.is_answered
        if is_quiet:
            self._released = set()
        # A Ctrl-C can cut a finalizer short.
        self.release([name for name, claim in self._open.copy().items() if claim() is None])
        self._send_releases()
        if self._open and is_quiet and now >= self._renew_at:
            self._renew_at = now + self._calls.spec.lease / _RENEWALS_PER_LEASE
            self._notify(pb.QueueRequest(renew=self._open.copy()))
        is_due = bool(self._open) and self._renew_at < now + LONGEST_TICK
        return is_due or bool(self._released or self._to_release)

    def _releasable(self) -> set[int]:
        """An ack that was interrupted goes on, and a release must not overtake it."""
        acks = self._acks.copy()
        return {n for n in self._to_release.copy() if n not in acks or acks[n].is_answered}

    def _send_releases(self) -> None:
        if not self._calls.session.closed and (names := self._releasable()):
            self._released |= names
            self._to_release -= names
            for name in names:
                self._acks.pop(name, None)
            self._notify(pb.QueueRequest(release=names))
        if self._released or self._to_release:
            self._worker.wake()

    def _notify(self, request: pb.QueueRequest) -> None:
        call = Call(self._calls.shard, request.SerializeToString())
        self._calls.send(call, after=self._notice)
        self._notice = call
