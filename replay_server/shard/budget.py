"""Keeps a shard's tables inside their memory, and its batches inside what is left."""

import logging
from collections.abc import Callable, Collection, Iterator

from replay_common.errors import InvalidInputError
from replay_common.limits import MIB, within
from replay_common.settings import TableSpec
from replay_server.config import ShardConfig, Table, spec_of
from replay_server.core import file_limits
from replay_server.core.queue.queue import Queue
from replay_server.core.table import TableShard
from replay_server.storage.change_log import Stored

log = logging.getLogger("replay_server")

_TABLES_SHARE = 0.6  # of the memory; the rest is for requests, batches and other processes
_PROCESS_BYTES = 100 * MIB
_BATCH_COPIES = 4  # on its way from the ring to the socket
SMALL_BATCH_BYTES = 16 * MIB  # always served


class Budget:
    """A table with `max_bytes` has its own. The others share the rest, and the largest yields.

    A queue can't yield, so it takes in no more than an equal share of that rest.
    """

    def __init__(self, config: ShardConfig, tables: Collection[Table] = ()) -> None:
        self._config, self._memory = config, config.memory
        self._watchers: dict[TableShard, Callable[[], None]] = {}
        self._sharing: dict[TableShard, int] = {}  # and the bytes that each takes
        self._queues: list[Queue] = []
        self._warned: set[str] = set()
        self.plan(tables)

    def plan(self, tables: Collection[Table]) -> None:
        """Shares out the memory anew. Then give each table its `max_bytes`."""
        config = self._config
        self._own: dict[str, int] = {}
        for table in tables:
            holders = spec_of(table, len(config.peers)).holders
            if config.index not in holders:
                self._own[table.name] = 0
            elif table.max_memory:
                self._own[table.name] = table.max_memory // len(holders)
        self._sharers = len(tables) - len(self._own)
        safe = int(max(config.memory - _PROCESS_BYTES, 32 * MIB) * _TABLES_SHARE)
        self._shared = max(safe - sum(self._own.values()), safe // 10)  # never starved outright
        # Judged by what the tables may come to hold, so that weights that fit once always fit.
        sharing = self._shared if self._sharers else 0
        taken = min(sum(self._own.values()) + sharing, safe)
        self.weights_room = max(config.memory - _PROCESS_BYTES - taken, 2 * SMALL_BATCH_BYTES)
        self._sharing = {
            t: size for t, size in self._sharing.items() if t.spec.name not in self._own
        }

    def check_plan(self, tables: Collection[Table], name: str) -> "Budget":
        """Refuses a change to the table of this name that would make another evict."""
        planned = Budget(self._config, tables)
        sharing = [each for each in self._watchers if each.spec.name not in planned._own]
        others = [each for each in sharing if each.spec.name != name]
        if others and planned._shared < min(sum(each.footprint for each in sharing), self._shared):
            largest = max(others, key=lambda each: each.footprint)
            raise InvalidInputError(
                f"that max_bytes would leave the tables without one {planned._shared:,} bytes on "
                f"each shard, and so evict from {largest.spec.name!r}, which takes "
                f"{largest.footprint:,}. Give {name!r} less, or first give that table a max_bytes"
            )
        return planned

    def forget(self, part: Stored) -> None:
        self._warned.discard(part.spec.name)
        self._queues = [each for each in self._queues if each is not part]
        if isinstance(part, TableShard):
            self._watchers.pop(part, None)
            self._sharing.pop(part, None)

    @property
    def spare(self) -> int:
        held = sum(each.bytes for each in self._watchers) + sum(each.bytes for each in self._queues)
        return max(self._memory - _PROCESS_BYTES - held, 0)

    @property
    def _left_by_queues(self) -> int:
        """Of what is shared. Acks never wait, so queues can grow past their shares."""
        taken = sum(queue.bytes for queue in self._queues if queue.spec.name not in self._own)
        return max(self._shared - taken, self._shared // (10 * self._sharers))

    def check_batch(self, size: int) -> None:
        if size > SMALL_BATCH_BYTES:
            most = max(self.spare // _BATCH_COPIES, SMALL_BATCH_BYTES)
            within("bytes in one batch, given this shard's spare memory", size, most)

    def max_bytes(self, spec: TableSpec) -> int:
        if spec.name in self._own:
            return self._own[spec.name]
        return self._shared // self._sharers if spec.traits.queue else self._shared

    def watch_queue(self, queue: Queue) -> None:
        if queue.shard in queue.spec.holders:
            self._queues.append(queue)

    def queue_grew(self, queue: Queue) -> None:
        if self._sharing and queue.spec.name not in self._own:
            self._report(list(self._share_out()))

    def watch(self, table: TableShard, evicted: Callable[[], None]) -> None:
        """`evicted` is called whenever the table has had to evict, for its own sake or not."""
        self._watchers[table] = evicted

    def room_for_open_episodes(self, table: TableShard) -> int:
        """Another table keeps its own open episodes, and its steps up to an equal share."""
        if table.spec.name in self._own:
            return table.max_bytes
        others = self._sharing.keys() - {table}
        shared = self._left_by_queues
        share = shared // (len(others) + 1)
        kept = (max(each.intake.claimed_bytes, min(self._sharing[each], share)) for each in others)
        return file_limits.memory_for_open_episodes(table, shared - sum(kept))

    def enforce(self, table: TableShard, allowance: int = 0) -> None:
        """Call this after a table has grown. `allowance` of its bytes are not counted."""
        if for_files := file_limits.trim_files(table, allowance):
            self._warn_once(table, for_files)
        trimmed = [table] if table.trim(table.max_bytes + allowance) or for_files else []
        if table.spec.name not in self._own:
            self._sharing[table] = table.footprint - allowance
            trimmed += self._share_out()
        self._report(trimmed)
        if table.evicted > table.first and table.ring.slots < table.spec.share(table.shard):
            self._warn_once(table)

    def _report(self, trimmed: list[TableShard]) -> None:
        for each in trimmed:
            self._warn_once(each)
            if each in self._watchers:
                self._watchers[each]()

    def _share_out(self) -> Iterator[TableShard]:
        """The largest table yields first, and the next largest if that is not enough."""
        taken, shared = self._sharing, self._left_by_queues
        if sum(taken.values()) <= shared:
            return
        for table in sorted(taken, key=taken.__getitem__, reverse=True):
            excess = sum(taken.values()) - shared
            if excess > 0:
                before = table.footprint
                if table.trim(before - excess):
                    taken[table] -= before - table.footprint
                    yield table

    def _warn_once(self, table: TableShard, for_files: bool = False) -> None:
        spec = table.spec
        if spec.name in self._warned or not table.size:
            return
        self._warned.add(spec.name)
        held = table.stored_bytes if for_files else table.bytes
        step_bytes = (held - table.intake.claimed_bytes) / len(table.ring)
        log.warning(
            "table %r is evicting for bytes, with %s of this shard's %s steps held, to stay within "
            "%s. Its capacity would need %s of about %s over all shards",
            spec.name,
            f"{table.size:,}",
            f"{spec.share(table.shard):,}",
            "max_bytes" if for_files or spec.name in self._own else "the machine's memory",
            "max_bytes" if for_files or spec.storage == "memory" else "memory",
            f"{step_bytes * spec.capacity / 1e6:,.1f} MB",
        )
