"""What a worker takes from a queue."""

import enum
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replay_client.queues.acks import checked_keep, checked_sizes, in_columns
from replay_client.queues.claims import Claim
from replay_client.queues.link import QueueLink
from replay_client.session.session import BRIEF_FLUSH
from replay_client.session.stream import refusal_error
from replay_common.errors import InvalidInputError, LeaseLostError
from replay_common.groups import Groups
from replay_common.leases import Ack, check_sizes, checked_version
from replay_common.nests import unflatten
from replay_common.views.choice import choose
from replay_common.views.items import Items
from replay_common.wire import replay_pb2 as pb


class _Ending(enum.Enum):
    ACKED = InvalidInputError, "this lease was acknowledged already"
    RELEASED = LeaseLostError, "this lease was released, so its groups can't be acknowledged"
    LOST = LeaseLostError, "this lease is lost, so its groups can't be acknowledged"


class Lease:
    """Groups that no other worker gets while this client lives, until `ack` or `release`.

    As a context manager it acks on a clean exit, and releases on an exception.
    """

    data: Any
    """The groups' rows end to end, nested as they went in."""
    keys: NDArray[np.int64]
    """One for each group, as the rest are. A group keeps its key through all stages."""
    sizes: NDArray[np.int64]
    """How many rows."""
    versions: NDArray[np.int64]
    deliveries: NDArray[np.int64]
    """1 the first time that a group is leased at this stage."""

    def __init__(self, client: object, link: QueueLink, claim: Claim, groups: Groups) -> None:
        assert groups.keys is not None and groups.deliveries is not None
        self._client = client  # kept alive, since a dropped client closes
        self._link, self._claim, self._keys, self._sizes = link, claim, groups.keys, groups.sizes
        self._ending: _Ending | None = None
        self._exit_acks = True
        nest = choose(Items(), groups.schema, claim.take.fields).nests["item"]
        self.data = unflatten(nest, iter(groups.decoded()))
        self.keys, self.sizes = groups.keys.copy(), groups.sizes.copy()
        self.versions, self.deliveries = groups.versions.copy(), groups.deliveries.copy()

    def ack(
        self, data: Any = None, *, sizes: Any = None, version: int | None = None, keep: Any = None
    ) -> None:
        """Moves the groups to the next stage, or finishes them after the last.

        `data`'s fields are added to the rows; with `sizes`, it takes their place. `keep` has a bool
        for each group, and the others are dropped. If this is refused, the lease stays open.
        """
        link = self._link
        if self._ending is not None:
            kind, reason = self._ending.value
            raise kind(reason)
        link.session.check_open()
        if self._conclude():  # an ack that was interrupted, or timed out, has counted meanwhile
            return
        next_stage, count = self._claim.take.stage + 1, len(self._keys)
        # If this ack fails, a bare one must not send the old rows on in its place.
        self._exit_acks = next_stage == len(link.spec.stages)
        if sizes is None and isinstance(data, Mapping) and not data:
            data = None
        if data is None and sizes is not None:
            raise InvalidInputError("sizes are for data that replaces the rows: give that too")
        if data is not None and next_stage == len(link.spec.stages):
            raise link.spec.no_next_stage()
        if version is not None:
            version = checked_version("version", version)
        keep = None if keep is None else checked_keep(keep, count)
        replace = sizes is not None
        sizes = checked_sizes(sizes, count) if replace else self._sizes
        check_sizes(sizes, keep)
        if data is None or not sizes.any():
            return self._send(Ack(self._claim.name, self._keys, version=version, keep=keep))
        fixed = link.schemas.get(next_stage)
        while True:
            try:
                groups = in_columns(data, sizes, replace, link.spec, fixed)
                return self._send(Ack(self._claim.name, self._keys, groups, replace, version, keep))
            except InvalidInputError:
                # Another worker may just have fixed the next stage's dtypes.
                if (latest := link.schemas.ask(next_stage)) == fixed:
                    raise
                fixed = latest

    def release(self) -> None:
        """Puts the groups back in their old places, unless the lease is over already."""
        self._release(None)

    def to_torch(self, device: Any = "cpu") -> Any:
        """`data` as tensors, with the same nesting and dtypes. Text stays as it is."""
        from replay_client.integrations.torch import to_torch

        return to_torch(self.data, device)

    def _send(self, ack: Ack) -> None:
        self._link.claims.ack(ack)
        self._conclude()

    def _conclude(self) -> bool:
        """Waits for an ack that was sent, and raises if it was refused. False if there is none."""
        claims, name = self._link.claims, self._claim.name
        if (response := claims.ack_answer(name)) is None:
            return False
        if not response.HasField("refusal") or response.counted:
            self._ending = _Ending.ACKED
        elif response.refusal.code == pb.Refusal.LEASE_LOST:
            self._ending = _Ending.LOST
        claims.ack_seen(name, is_over=self._ending is not None)
        if response.HasField("refusal"):
            raise refusal_error(response.refusal)
        return True

    def _release(self, timeout: float | None) -> None:
        if self._ending is None:
            self._ending, session = _Ending.RELEASED, self._link.session
            if session.is_open:
                self._link.claims.release([self._claim.name])
                self._link.claims.wait_for_releases(session.deadline(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        try:
            if kind is None and self._ending is None and self._exit_acks:
                self.ack()
        finally:
            self._release(BRIEF_FLUSH)

    def __repr__(self) -> str:
        where = self._link.spec.stage_title(self._claim.take.stage)
        return f"<Lease on {len(self._keys):,} groups at {where}>"
