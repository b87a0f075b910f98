"""Keeps a shard's tables inside their memory, and its batches inside what is left."""

import logging

from replay_client.limits import MIB, within
from replay_server.config import ShardConfig, Table
from replay_server.core.state import TableState

log = logging.getLogger("replay_server")

_TABLES_SHARE = 0.6  # of the memory; the rest is for requests, batches and other processes
_PROCESS_BYTES = 100 * MIB
_BATCH_COPIES = 4  # on its way from the ring to the socket
SMALL_BATCH_BYTES = 16 * MIB  # always served


class Budget:
    """A table with `max_bytes` has its own. The others share the rest, and the largest yields."""

    def __init__(self, config: ShardConfig) -> None:
        self._shards = len(config.peers)
        self._own = {t.name: t.max_bytes // self._shards for t in config.tables if t.max_bytes}
        safe = int(max(config.memory - _PROCESS_BYTES, 32 * MIB) * _TABLES_SHARE)
        self._shared = max(safe - sum(self._own.values()), safe // 10)
        # Judged by what the tables may come to hold, so that weights that fit once always fit.
        sharing = self._shared if len(self._own) < len(config.tables) else 0
        tables = min(sum(self._own.values()) + sharing, safe)
        self.weights_room = max(config.memory - _PROCESS_BYTES - tables, 2 * SMALL_BATCH_BYTES)
        self._sharing: dict[TableState, int] = {}  # and the bytes of each
        self._told: set[str] = set()
        self._memory = config.memory
        self._states: set[TableState] = set()

    @property
    def spare(self) -> int:
        return max(self._memory - _PROCESS_BYTES - sum(state.bytes for state in self._states), 0)

    def check_batch(self, size: int) -> None:
        if size > SMALL_BATCH_BYTES:
            most = max(self.spare // _BATCH_COPIES, SMALL_BATCH_BYTES)
            within("bytes in one batch, given this shard's spare memory", size, most)

    def max_bytes(self, table: Table) -> int:
        return self._own.get(table.name, self._shared)

    def note(self, state: TableState) -> None:
        self._states.add(state)
        if state.spec.name not in self._own:
            self._sharing[state] = state.bytes

    def enforce(self, state: TableState) -> None:
        """Call this after a table has grown."""
        if state.table is None:
            return
        limits = {state: state.max_bytes}
        self.note(state)
        if (excess := sum(self._sharing.values()) - self._shared) > 0:
            largest = max(self._sharing, key=self._sharing.__getitem__)
            limits[largest] = self._sharing[largest] - excess
        trimmed = [each for each, limit in limits.items() if each.table and each.table.trim(limit)]
        for each in trimmed:
            self.note(each)
        short_ring = state.evicted and state.table.ring.slots < state.spec.share(state.shard)
        for each in [*trimmed, state] if short_ring else trimmed:
            self._tell(each)

    def _tell(self, state: TableState) -> None:
        spec = state.spec
        if spec.name in self._told or not state.size:
            return
        self._told.add(spec.name)
        log.warning(
            "table %r is evicting for bytes, with %s of this shard's %s steps held, to stay within "
            "%s. Its capacity would need max_bytes of about %s over all shards",
            spec.name,
            f"{state.size:,}",
            f"{spec.share(state.shard):,}",
            "max_bytes" if spec.name in self._own else "the machine's memory",
            f"{state.bytes / state.size * spec.capacity / 1e6:,.1f} MB",
        )
