"""All that a shard knows of one table, before and after it has a schema."""

import collections
from collections.abc import Collection

import numpy as np

from replay_client import limits
from replay_client.data.schema import Schema
from replay_client.data.spec import TableSpec
from replay_client.data.steps import Insertion, Steps
from replay_client.errors import InvalidInputError
from replay_server.core.episodes import Name, names_of
from replay_server.core.keys import Keys
from replay_server.core.ledger import Ledger
from replay_server.core.priorities import Priorities
from replay_server.core.ring import Ring
from replay_server.core.table import TableShard, slots_for

MAX_WRITERS = 100_000  # remembered, to spot what they send again; the longest silent go first


class TableState:
    def __init__(
        self, spec: TableSpec, shard: int, max_bytes: int, rng: np.random.Generator
    ) -> None:
        self.spec, self.shard, self.max_bytes, self._rng = spec, shard, max_bytes, rng
        self.table: TableShard | None = None
        self.keys = Keys(shard, spec.shards)
        self.priorities = Priorities(spec)
        self.ledger = Ledger(spec)
        self.sequences: collections.OrderedDict[int, int] = collections.OrderedDict()
        # The latest gaps in writers' sequences: a writer, and the numbers before and after.
        self.skipped: collections.deque[tuple[int, int, int]] = collections.deque(maxlen=1000)
        self.sampled = self.stale_updates = 0
        self.newest = (0.0, 0, 0)  # the newest step's time of arrival, writer and tally

    @property
    def inserted(self) -> int:
        return self.table.ring.head if self.table else 0

    @property
    def evicted(self) -> int:
        return self.table.ring.tail if self.table else 0

    @property
    def size(self) -> int:
        return self.inserted - self.evicted

    @property
    def bytes(self) -> int:
        return self.table.bytes if self.table else 0

    @property
    def dropped(self) -> int:
        return self.table.unfinished.dropped if self.table and self.table.unfinished else 0

    @property
    def lead(self) -> float:
        return self.ledger.lead

    def prepare(self, schema: Schema) -> TableShard:
        """What `table` is to be under this schema."""
        self.spec.check_schema(schema)
        ring = Ring(slots_for(schema, self.spec, self.shard, self.max_bytes))
        return TableShard(self.spec, schema, ring, self.keys, self.priorities, self._rng)

    def has_seen(self, writer: int, sequence: int) -> bool:
        """Raises for a request that was passed over: its refusal may never have arrived."""
        if not 0 < sequence <= self.sequences.get(writer, 0):
            return False
        if any(who == writer and before < sequence < after for who, before, after in self.skipped):
            raise InvalidInputError("the shard refused them, as for a full disk, before a restart")
        return True

    def check_open_episodes(self, steps: Steps) -> None:
        assert self.table is not None
        already = self.table.open_episodes
        if steps.runs is not None and len(already) + len(steps.runs) > limits.MAX_OPEN_EPISODES:
            going = names_of(steps.runs[steps.runs["ending"] == 0])
            if any(name not in already for name in going):
                raise InvalidInputError(
                    f"open episodes on one shard: past the limit of {limits.MAX_OPEN_EPISODES:,}"
                )

    def insert(
        self, insertion: Insertion, steps: Steps | None, refused: Collection[Name], time: float
    ) -> None:
        """`steps` are the insertion's, taken in by the store."""
        table, writer, before = self.table, insertion.writer, self.inserted
        assert table is not None
        if insertion.late is not None:  # first, as if they had come with their steps
            self.priorities.note(insertion.late.priorities)
        if steps is not None:
            table.insert(steps, refused)
        if insertion.late is not None and table.masses is not None:
            table.settle(writer, insertion.late, steps)
        if insertion.cut:
            table.cut([(writer, name) for name in insertion.cut])
        self._count_inserted(before, (time, writer, insertion.tally))
        if insertion.sequence:
            if (last := self.sequences.get(writer, 0)) + 1 < insertion.sequence:
                self.skipped.append((writer, last, insertion.sequence))
            self.sequences[writer] = insertion.sequence
            self.sequences.move_to_end(writer)
            if len(self.sequences) > MAX_WRITERS:
                self.sequences.popitem(last=False)

    def lingering(self) -> dict[int, list[Name]]:
        """The writers with something that `dismiss` would end, and their open episodes."""
        names: dict[int, list[Name]] = {writer: [] for writer in self.priorities.awaited}
        for name in self.table.open_episodes if self.table else ():
            names.setdefault(name[0], []).append(name)
        return names

    def dismiss(self, writer: int, time: float, names: list[Name] | None = None) -> None:
        """Closes the episodes of a writer that is gone as truncated. `names` saves a search."""
        self.priorities.awaited.pop(writer, None)
        if self.table is not None:
            before = self.inserted
            if names is None:
                names = [name for name in self.table.open_episodes if name[0] == writer]
            self.table.cut(names)
            self._count_inserted(before, (time, writer, 0))

    def count_sampled(self, steps: int) -> None:
        self.sampled += steps
        self.ledger.sampled[self.shard] += steps

    def _count_inserted(self, before: int, newest: tuple[float, int, int]) -> None:
        if self.inserted > before:
            self.ledger.inserted[self.shard] += self.inserted - before
            self.newest = newest
