"""Takes, one at a time or ahead of the worker."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Self

from replay_client.queues.claims import Claim
from replay_client.queues.lease import Lease
from replay_client.queues.link import QueueLink
from replay_client.session.deadline import Deadline
from replay_client.session.session import BRIEF_FLUSH
from replay_client.session.stream import refusal_error
from replay_common.errors import InputEndedError, InvalidInputError, QueueEndedError
from replay_common.leases import Take
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.queues import read_groups


@contextlib.contextmanager
def not_as_an_end() -> Iterator[None]:
    """A take may report an earlier insert's refusal, which must not look like its stage's end."""
    try:
        yield
    except InputEndedError as error:
        raise InvalidInputError(*error.args) from None


def take_one(client: object, link: QueueLink, take: Take, deadline: Deadline) -> Lease:
    claim = link.claims.take(take, deadline.remaining)
    try:
        return _lease(client, link, claim, _wait(link, claim, deadline), deadline)
    except BaseException:
        link.claims.release([claim.name])  # at once: a traceback may keep the claim alive
        raise


class Leases:
    """Stops when the queue has ended. Closing or dropping it releases what it has prefetched."""

    def __init__(
        self, client: object, link: QueueLink, take: Take, prefetch: int, timeout: float | None
    ) -> None:
        self._client, self._link, self._take = client, link, take
        self._prefetch, self._timeout = prefetch, timeout
        self._ahead: collections.deque[Claim] = collections.deque()
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Lease:
        if self._closed:
            raise StopIteration
        with not_as_an_end():
            self._link.session.check()
        try:
            lease = self._next(self._link.session.deadline(self._timeout))
        except QueueEndedError:
            self.close()
            raise StopIteration from None
        while len(self._ahead) < self._prefetch:
            after = self._ahead[-1] if self._ahead else None
            self._ahead.append(self._link.claims.take(self._take, None, after))
        return lease

    def _next(self, deadline: Deadline) -> Lease:
        link = self._link
        if not self._ahead:
            return take_one(self._client, link, self._take, deadline)
        response = _wait(link, self._ahead[0], deadline)  # after a timeout it keeps its turn
        if response.HasField("groups") and link.claims.has_lapsed(self._ahead[0]):
            self._release_ahead()  # all, or a new take could wait behind them for their groups
            return take_one(self._client, link, self._take, deadline)
        claim = self._ahead.popleft()
        try:
            return _lease(self._client, link, claim, response, deadline)
        except BaseException:
            link.claims.release([claim.name])
            raise

    def close(self) -> None:
        self._closed = True
        if self._ahead and self._link.session.is_open:
            self._release_ahead()
            self._link.claims.wait_for_releases(self._link.session.deadline(BRIEF_FLUSH))

    def _release_ahead(self) -> None:
        self._link.claims.release([claim.name for claim in self._ahead])
        self._ahead.clear()


def _wait(link: QueueLink, claim: Claim, deadline: Deadline) -> pb.QueueResponse:
    why = functools.partial(link.calls.explain, deadline, claim.take.stage)
    return claim.taking.wait(deadline, why, answer_due=claim.timeout is not None)


def _lease(
    client: object, link: QueueLink, claim: Claim, response: pb.QueueResponse, deadline: Deadline
) -> Lease:
    if response.refusal.code == pb.Refusal.TIMED_OUT:
        raise deadline.timed_out(response.refusal.reason)
    if response.HasField("refusal"):
        raise refusal_error(response.refusal)
    claim.taking.answer(pb.QueueResponse())  # so that the lease doesn't keep its rows twice
    return Lease(client, link, claim, read_groups(response.groups, link.spec, trusted=True))
