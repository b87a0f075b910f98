"""What an admin does to a shard's part of a table: clear it, delete from it, or alter it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from replay_common.arrays import Array
from replay_common.settings import TableSpec
from replay_common.steps import Name
from replay_server.core.kinds import PARTS
from replay_server.core.select.indexes import Indexes
from replay_server.core.store.deleted import Deleted
from replay_server.core.store.ring import Move, Ring
from replay_server.core.table import TableShard, slots_for

_AT_ONCE = 1 << 18  # steps, so that the work on a large table takes little memory


def clear(table: TableShard, epoch: int) -> None:
    """Positions go on, so no key comes back. Senders stay, so a resent insert is still spotted."""
    table.intake.close()
    table.intake = type(table.intake)(table.store)
    _evict_to(table, table.inserted)
    table.trim(0)  # which gives the memory back
    table.store.deleted = Deleted(table.ring.rows)
    table.selector.highest, table.selector.awaited = 1.0, {}
    table.indexes = Indexes(table.store, table.selector)
    table.ledger.clear()
    table.sampled = table.stale_updates = 0
    table.epoch, table.first = epoch, table.inserted


def to_delete(table: TableShard, keys: Array) -> tuple[Array, list[Name]]:
    """The positions of the steps that go with these keys, and the episodes that are still open."""
    positions = table.keys.positions(keys)
    if not len(positions := positions[table.holds(positions)]):
        return positions, []
    slots, names = table.store.whole(table.ring.slot_of(positions))
    return table.ring.position_of(slots), names


def delete(table: TableShard, positions: Array, names: list[Name]) -> None:
    deleted, held = table.store.deleted, table.ring.holds(positions)
    deleted.add(table.ring.slot_of(np.unique(positions[held])))
    deleted.total += len(held) - int(held.sum())  # a restore evicts steps before their time
    deleted.open.update(names)
    table.indexes = Indexes(table.store, table.selector)


def selection(spec: TableSpec) -> dict[str, Any]:
    """The settings that decide the masses."""
    return {name: getattr(spec, name) for name in ("kind", *PARTS[spec.kind][1].settings)}


def select_by(table: TableShard, settings: Mapping[str, Any]) -> None:
    """Works the masses out again, for another `selection`."""
    if settings == selection(table.spec):
        return
    spec, old = dataclasses.replace(table.spec, **settings), table.selector
    new = PARTS[spec.kind][1](spec, table.ring)
    new.highest = min(old.highest, spec.max_priority)
    if type(new) is type(old):
        new.awaited = old.awaited
    for slots in _slices(table.ring):
        priorities = old.priorities(slots)
        new.added(slots, None if priorities is None else priorities.clip(max=new.highest))
    old.close()
    table.spec, table.selector, table.indexes = spec, new, Indexes(table.store, new)


def move_for(table: TableShard, spec: TableSpec, max_bytes: int) -> Move | None:
    """If these limits need a ring of another size. Raises if they can't be held."""
    if not table.schema:
        return None
    slots = slots_for(table.schema, spec, table.shard, max_bytes)
    fits = slots <= table.ring.slots <= spec.share(table.shard)  # `trim` sees to the bytes
    return None if fits else Move(table.ring, slots)


def set_limits(table: TableShard, spec: TableSpec, max_bytes: int) -> None:
    """Takes every setting but the `selection`, which must be the same. Then trim the table."""
    if move := move_for(table, spec, max_bytes):
        _evict_to(table, table.inserted - move.ring.slots)
        move.begin()
        table.store.move(move)
        table.selector.move(move)
        table.ring, table.indexes = move.ring, Indexes(table.store, table.selector)
    table.spec, table.max_bytes = spec, max_bytes
    table.ledger.set_ratio(spec)


def _evict_to(table: TableShard, position: int) -> None:
    while table.evicted < position:
        table.evict_to(min(table.evicted + _AT_ONCE, position))


def _slices(ring: Ring) -> Iterator[Array]:
    for start in range(ring.tail, ring.head, _AT_ONCE):
        yield ring.slots_between(start, min(start + _AT_ONCE, ring.head))
