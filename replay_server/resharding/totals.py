"""A table's counters: added up over the old shards, and shared out among the new."""

import collections
import operator

from replay_server.core.ledger import Counts
from replay_server.core.table import TableShard
from replay_server.resharding.dealing import shares

Newest = tuple[float, int, int]  # as `TableShard.newest`


class Totals:
    def __init__(self, shards: int) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._ledger, self._origin = Counts(shards), Counts(shards)
        self._highest, self._epoch = 0.0, 0
        self.knows_ratio = False  # format 1 does not say which ratio its counts were made under
        self.newest: dict[int, Newest] = {}  # by old shard

    def add(self, part: TableShard) -> None:
        deleted, ledger = part.store.deleted, part.ledger
        self._counts.update(
            size=part.size,
            evicted=max(part.evicted - part.first - deleted.total + deleted.held, 0),
            deleted=deleted.total,
            sampled=part.sampled,
            stale_updates=part.stale_updates,
            dropped=part.intake.dropped,
        )
        self._ledger.merge(ledger.inserted, ledger.sampled)
        self._origin.merge(ledger.origin.inserted, ledger.origin.sampled)
        self._highest = max(self._highest, part.selector.highest)
        self._epoch = max(self._epoch, part.epoch)
        self.knows_ratio |= ledger.stored_settings is not None
        self.newest[part.shard] = part.newest

    @property
    def size(self) -> int:
        return self._counts["size"]

    def newest_last(self) -> list[int]:
        """The old shards, by their newest steps. One sender's tallies say more than the clocks."""
        latest = {sender: time for time, sender, _ in sorted(self.newest.values())}
        ranks = {shard: (latest[who], tally) for shard, (_, who, tally) in self.newest.items()}
        return sorted(sorted(ranks), key=ranks.__getitem__)

    def share_counters(self, parts: list[TableShard]) -> None:
        """Among empty parts, whose steps then start after those that are gone."""
        for shard, part in enumerate(parts):
            own = collections.Counter(
                {name: int(shares(each, len(parts))[shard]) for name, each in self._counts.items()}
            )
            part.skip_to(own["evicted"] + own["deleted"])
            part.store.deleted.total, part.intake.dropped = own["deleted"], own["dropped"]
            part.sampled, part.stale_updates = own["sampled"], own["stale_updates"]
            part.selector.highest, part.epoch = self._highest, self._epoch

    def share_ledger(self, parts: list[TableShard], inserted: list[int]) -> None:
        """The ledger has more than is `inserted` if a shard once lost steps."""

        def shared(total: int) -> list[int]:
            return list(map(int, shares(total, len(parts))))

        lost = shared(max(sum(self._ledger.inserted) - sum(inserted), 0))
        now = list(map(operator.add, inserted, lost)), shared(sum(self._ledger.sampled))
        then = shared(sum(self._origin.inserted)), shared(sum(self._origin.sampled))
        for part in parts:
            part.ledger.merge(*now)
            part.ledger.origin.merge(*then)
