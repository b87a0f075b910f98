"""Keeps a shard's tables inside their memory, and its batches inside what is left."""

import logging
from collections.abc import Callable, Iterator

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
        self._memory = config.memory
        self._watchers: dict[TableState, Callable[[], None]] = {}
        self._sharing: dict[TableState, int] = {}  # and the bytes that each takes
        self._told: set[str] = set()

    @property
    def spare(self) -> int:
        return max(self._memory - _PROCESS_BYTES - sum(state.bytes for state in self._watchers), 0)

    def check_batch(self, size: int) -> None:
        if size > SMALL_BATCH_BYTES:
            most = max(self.spare // _BATCH_COPIES, SMALL_BATCH_BYTES)
            within("bytes in one batch, given this shard's spare memory", size, most)

    def max_bytes(self, table: Table) -> int:
        return self._own.get(table.name, self._shared)

    def watch(self, state: TableState, evicted: Callable[[], None]) -> None:
        """`evicted` is called whenever the table has had to evict, for its own sake or not."""
        self._watchers[state] = evicted

    def room_for_open_episodes(self, state: TableState) -> int:
        """Other tables' steps can be evicted for them, but not other tables' open episodes."""
        others = self._sharing.keys() - {state} if state.spec.name not in self._own else ()
        return state.max_bytes - sum(each.table.claimed_bytes for each in others if each.table)

    def enforce(self, state: TableState, allowance: int = 0) -> None:
        """Call this after a table has grown. `allowance` of its bytes are not counted."""
        if state.table is None:
            return
        trimmed = [state] if state.table.trim(state.max_bytes + allowance) else []
        if state.spec.name not in self._own:
            self._sharing[state] = state.table.footprint - allowance
            trimmed += self._share_out()
        for each in trimmed:
            self._tell(each)
            if each in self._watchers:
                self._watchers[each]()
        if state.evicted and state.table.ring.slots < state.spec.share(state.shard):
            self._tell(state)

    def _share_out(self) -> Iterator[TableState]:
        """The largest table yields first, and the next largest if that is not enough."""
        taken = self._sharing
        if sum(taken.values()) <= self._shared:
            return
        for state in sorted(taken, key=taken.__getitem__, reverse=True):
            excess = sum(taken.values()) - self._shared
            if excess > 0 and state.table is not None:
                before = state.table.footprint
                if state.table.trim(before - excess):
                    taken[state] -= before - state.table.footprint
                    yield state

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
