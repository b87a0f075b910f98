"""An admin's requests. The shard that takes one checks it, and adds it to the catalogue."""

import abc
import base64
import contextlib
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import InvalidInputError
from replay_common.settings import table_named
from replay_server.catalogue import Catalogue, Entry, Task
from replay_server.config import ALTERABLE, Table, changed, check_storage, check_table
from replay_server.core.kinds import can_become
from replay_server.shard.tables import Tables
from replay_server.storage.checkpoints import folder_name


@dataclass
class Request(abc.ABC):
    name: str
    warnings: list[str] = field(default_factory=list, init=False)

    def add_to(self, catalogue: Catalogue, tables: Tables, id: int, now: int) -> Catalogue:
        if id in catalogue.tasks:  # it was sent again
            return catalogue
        stamp = catalogue.next_stamp(now)
        return self._added(catalogue, tables, id, stamp)

    @abc.abstractmethod
    def _added(self, catalogue: Catalogue, tables: Tables, id: int, stamp: int) -> Catalogue: ...


class TableRequest(Request):
    def _added(self, catalogue: Catalogue, tables: Tables, id: int, stamp: int) -> Catalogue:
        entry = self._entry(catalogue.entry(self.name), tables, stamp)
        return catalogue.with_entry(self.name, entry).with_task(id, Task(stamp=stamp))

    @abc.abstractmethod
    def _entry(self, entry: Entry, tables: Tables, stamp: int) -> Entry: ...


@dataclass
class Create(TableRequest):
    settings: dict[str, Any]
    exist_ok: bool

    def _entry(self, entry: Entry, tables: Tables, stamp: int) -> Entry:
        table, existing = Table(self.name, **self.settings), tables.described()
        if (held := existing.get(self.name)) is None:
            limits.within("tables", len(existing) + 1, limits.MAX_TABLES)
            check_table(table, len(tables.config.peers))
            check_storage(table, tables.config.data_dir)
            tables.budget.check_plan([*existing.values(), table], self.name)
            return Entry(id=stamp, epoch=stamp, decider=tables.config.index, table=table)
        if not self.exist_ok:
            raise InvalidInputError(
                f"there is a table {self.name!r} already: alter or drop it, or pass exist_ok=True"
            )
        if others := [f"{n}={own!r}" for n, own in held if own != getattr(table, n)]:
            self.warnings.append(f"table {self.name!r} exists, and keeps its {', '.join(others)}")
        return entry


@dataclass
class Alter(TableRequest):
    settings: dict[str, Any]

    def _entry(self, entry: Entry, tables: Tables, stamp: int) -> Entry:
        described, settings = tables.described(), self.settings
        before = table_named(self.name, described)
        if settings.get("samples_per_insert", True) is None:
            settings = {"tolerance": None} | settings
        if not can_become(before.kind, kind := str(settings.get("kind", before.kind))):
            raise InvalidInputError(
                f"table {self.name!r} is {before.kind}, and can't become {kind[:40]!r}: kind "
                f"changes only between 'uniform' and 'prioritized'"
            )
        after = changed(before, settings)
        if fixed := [n for n, value in after if n not in ALTERABLE and value != getattr(before, n)]:
            raise InvalidInputError(
                f"{fixed[0]} can't change while table {self.name!r} is served. These can: "
                f"{', '.join(ALTERABLE)}"
            )
        check_table(after, len(tables.config.peers))
        budget = tables.budget.check_plan((described | {self.name: after}).values(), self.name)
        with contextlib.suppress(KeyError):  # if the shard could not open it
            tables.served[self.name].check(spec := tables.spec(after), budget.max_bytes(spec))
        return entry.altered(after.model_dump(include=settings.keys() & ALTERABLE), stamp)


class Clear(TableRequest):
    def _entry(self, entry: Entry, tables: Tables, stamp: int) -> Entry:
        table_named(self.name, tables.described())
        return entry.but(epoch=stamp)


class Drop(TableRequest):
    def _entry(self, entry: Entry, tables: Tables, stamp: int) -> Entry:
        table_named(self.name, tables.described())
        return Entry(id=entry.id, epoch=stamp, dropped=True)


@dataclass
class Delete(Request):
    keys: Array

    def _added(self, catalogue: Catalogue, tables: Tables, id: int, stamp: int) -> Catalogue:
        holders = tables.spec(table_named(self.name, tables.described())).holders
        keys = np.unique(self.keys[self.keys >= 0])
        owners = holders[0] + keys % len(holders)
        left = {
            shard: base64.b64encode(keys[owners == shard].tobytes()).decode()
            for shard in np.unique(owners).tolist()
        }
        return catalogue.with_task(id, Task(stamp=stamp, kind="delete", name=self.name, left=left))


@dataclass
class ChangeCheckpoints(Request):
    kind: Literal["publish", "abandon", "remove_checkpoint"]
    target: str = ""  # the checkpoint's id

    def _added(self, catalogue: Catalogue, tables: Tables, id: int, stamp: int) -> Catalogue:
        checkpoints = tables.directory.checkpoints
        folder_name(self.name)
        if self.kind != "remove_checkpoint":
            checkpoints.unfinished(self.target)
        if self.kind == "publish":
            checkpoints.check_free(self.name)
            checkpoints.check_saved(self.target)
        left = dict.fromkeys(range(len(tables.config.peers)), "")
        task = Task(stamp=stamp, kind=self.kind, name=self.name, target=self.target, left=left)
        return catalogue.with_task(id, task)
