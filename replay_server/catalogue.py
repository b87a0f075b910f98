"""The catalogue: all that was changed while the cluster ran.

Any shard may add a change, and shards merge each other's catalogues in any order. So a change needs
no particular shard to be up, and reaches the others when they are back. Changes are ordered by
their stamps: microseconds since 1970, but above every earlier stamp.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from replay_server.config import ALTERABLE, Table, changed
from replay_server.core.kinds import can_become

T = TypeVar("T")

_REMEMBERED_TASKS = 64  # of those that are done, to spot a request that is sent again


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def but(self, **fields: Any) -> Self:
        """Unlike `model_copy`, it leaves cached properties behind."""
        own = {name: getattr(self, name) for name in type(self).model_fields}
        return self.model_construct(**own | fields)


class Entry(_Model):
    """Of a table's name. The default suits a table of the config that was never changed."""

    id: int = 0  # the stamp of its creation
    epoch: int = 0  # the same, or of its last clear
    dropped: bool = False
    decider: int = 0  # the shard that decides its schema
    table: Table | None = None  # as it was created. Each shard's config may change its own copy.
    settings: dict[str, tuple[int, Any]] = {}  # each that was altered, after its stamp
    taken: dict[str, tuple[int, Any]] = {}  # the same of those that were last taken from a config

    def merged(self, other: "Entry") -> "Entry":
        if self.id != other.id:
            return self if self.id > other.id else other
        if self.dropped or other.dropped:
            return Entry(id=self.id, epoch=max(self.epoch, other.epoch), dropped=True)
        return self.but(
            epoch=max(self.epoch, other.epoch),
            decider=max(self.decider, other.decider),
            table=self.table or other.table,
            settings=_union(self.settings, other.settings, _later),
            taken=_union(self.taken, other.taken, _later),
        )

    def applied_to(self, table: Table) -> Table:
        """Settings that were each sound may clash once merged. Then the lesser one yields."""
        if not self.settings:
            return table
        settings = dict(table) | {name: value for name, (_, value) in self.settings.items()}
        settings["min_size"] = min(settings["min_size"], settings["capacity"])
        if settings["samples_per_insert"] is None:
            settings["tolerance"] = None
        return changed(table, settings)

    def altered(self, settings: Mapping[str, Any], stamp: int) -> "Entry":
        return self.but(settings=self.settings | {n: (stamp, each) for n, each in settings.items()})


class Task(_Model):
    """An admin's request, and the work that it leaves for each shard to do once."""

    stamp: int
    kind: Literal["", "delete", "publish", "abandon", "remove_checkpoint"] = ""
    name: str = ""
    target: str = ""  # a checkpoint's id
    left: dict[int, str] = {}  # the shards that have yet to do it, each with its keys in base64
    deleted: dict[int, int] = {}  # steps, by shard

    def merged(self, other: "Task") -> "Task":
        return self.but(
            stamp=max(self.stamp, other.stamp),
            left={shard: keys for shard, keys in self.left.items() if shard in other.left},
            deleted=_union(self.deleted, other.deleted, max),
        )

    def done_by(self, shard: int, deleted: int) -> "Task":
        left = {each: keys for each, keys in self.left.items() if each != shard}
        return self.but(left=left, deleted=self.deleted | {shard: deleted})


class Catalogue(_Model):
    timeline: str = ""  # the id of the checkpoint that the cluster was last restored from
    entries: dict[str, Entry] = {}
    tasks: dict[int, Task] = {}  # by the request's id

    @functools.cached_property
    def digest(self) -> bytes:
        shared = self.model_dump(mode="json", exclude={"entries": {"__all__": {"table"}}})
        text = json.dumps(shared, sort_keys=True).encode()
        return hashlib.sha256(text).digest()[:16] if self.entries or self.tasks else b""

    @functools.cached_property
    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    def entry(self, name: str) -> Entry:
        return self.entries.get(name) or Entry()

    def next_stamp(self, now: int) -> int:
        stamps = [task.stamp for task in self.tasks.values()]
        for entry in self.entries.values():
            stamps += [entry.epoch, *(stamp for stamp, _ in entry.settings.values())]
        return max(now, max(stamps, default=0) + 1)

    def with_entry(self, name: str, entry: Entry) -> "Catalogue":
        return self.but(entries=self.entries | {name: entry})

    def with_task(self, id: int, task: Task) -> "Catalogue":
        return self.but(tasks=_remembered(self.tasks | {id: task}))

    def merged(self, other: "Catalogue") -> "Catalogue":
        return self.but(
            entries=_union(self.entries, other.entries, Entry.merged),
            tasks=_remembered(_union(self.tasks, other.tasks, Task.merged)),
        )

    def tables(self, configured: Mapping[str, Table]) -> dict[str, Table]:
        """Those that exist, with their present settings."""
        found = {}
        for name in {**configured, **self.entries}:
            entry = self.entry(name)
            if not entry.dropped and (table := entry.table or configured.get(name)):
                found[name] = entry.applied_to(table)
        return found


class Saved(_Model):
    """What a shard keeps from one start to the next."""

    catalogue: Catalogue = Catalogue()
    configured: dict[str, Table] = {}  # each table as the config last had it
    dropped: dict[str, int] = {}  # the ids of tables whose files may still be there

    def started_with(self, tables: list[Table], now: int) -> "Saved":
        """Takes what has changed in the config since the last start. All else stands."""
        catalogue, stamp = self.catalogue, self.catalogue.next_stamp(now)
        for table in tables:
            entry = catalogue.entry(table.name)
            if (taken := _taken(entry, self.configured.get(table.name), table, stamp)) != entry:
                catalogue = catalogue.with_entry(table.name, taken)
        # A dropped table that the config leaves out is forgotten, so it is new if it comes back.
        kept = {n: each for n, each in self.configured.items() if not catalogue.entry(n).dropped}
        return self.but(catalogue=catalogue, configured=kept | {t.name: t for t in tables})


def _taken(entry: Entry, before: Table | None, table: Table, stamp: int) -> Entry:
    if entry.dropped:  # Every shard must come to the same id, whenever it starts.
        return entry if before else Entry(id=entry.epoch + 1, epoch=entry.epoch + 1)
    if before is None and entry.table is None:
        return entry
    # Where the config gains a table that was created live, what it doesn't say stands.
    earlier, said = before or Table(table.name), set() if before else table.model_fields_set
    said = said - {"name", "kind", "capacity"}  # which count as set even by their defaults
    settings = {n: value for n, value in table if n in said or value != getattr(earlier, n)}
    kind = (entry.table or earlier).kind
    if entry.table is not None:
        entry = entry.but(table=entry.table.model_copy(update=settings))
    if not can_become(kind, settings.get("kind", kind)):  # Running shards could not follow.
        return entry.but(settings={})
    # In a rolling restart only the first shard takes it, or the later ones would undo an alter.
    known = {name: value for name, (_, value) in entry.taken.items()}
    news = {n: v for n, v in settings.items() if n in ALTERABLE and (n, v) not in known.items()}
    taken = entry.taken | {name: (stamp, value) for name, value in news.items()}
    return entry.altered(news, stamp).but(taken=taken)


def _later(one: tuple[int, Any], other: tuple[int, Any]) -> tuple[int, Any]:
    return max(one, other, key=lambda setting: (setting[0], json.dumps(setting[1])))


def _union(ours: Mapping[Any, T], theirs: Mapping[Any, T], merge: Callable[[T, T], T]) -> Any:
    both = {key: merge(ours[key], theirs[key]) for key in ours.keys() & theirs.keys()}
    return {**ours, **theirs, **both}


def _remembered(tasks: dict[int, Task]) -> dict[int, Task]:
    """Oldest first."""
    in_order = sorted(tasks, key=lambda id: (tasks[id].stamp, id))
    recent = set(in_order[-_REMEMBERED_TASKS:])
    return {id: tasks[id] for id in in_order if id in recent or tasks[id].left}
