"""Copies a whole cluster: its tables one by one, its weights and its catalogue."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from rich.progress import Progress

from replay_common.errors import InvalidInputError, ReplayError
from replay_server.catalogue import Saved
from replay_server.config import check_table
from replay_server.resharding import source, target
from replay_server.resharding.dealing import shares
from replay_server.resharding.queues import copy_queue
from replay_server.resharding.rings import RingCopy
from replay_server.resharding.stored import StoredTable, stored_tables
from replay_server.storage import labels
from replay_server.storage.catalogue import write_catalogue
from replay_server.storage.files import sync_path
from replay_server.storage.held_weights import HeldWeights
from replay_server.storage.weights import WEIGHTS, WeightsFile

_WEIGHTS_COPIES = 3  # as many as a learner publishes


@dataclass
class CopiedTable:
    name: str
    sizes: list[int]  # by new shard
    episodes: int | None  # None for plain items
    capacity: int | None  # None if the source does not say

    @property
    def least_capacity(self) -> int:
        """At which every shard's share holds all that it was given."""
        shards = len(self.sizes)
        return max((size - 1) * shards + shard + 1 for shard, size in enumerate(self.sizes))

    def excess(self, capacity: int) -> int:
        """The steps that lie beyond their shards' shares of this capacity."""
        return int((self.sizes - shares(capacity, len(self.sizes))).clip(min=0).sum())


@dataclass
class CopiedQueue:
    name: str
    groups: int
    rows: int


@dataclass
class Copied:
    old_shards: int
    tables: list[CopiedTable | CopiedQueue]
    has_weights: bool


def reshard(data_dir: Path, new_dir: Path, shards: int, progress: Progress) -> Copied:
    """Never changes `data_dir`."""
    try:
        with source.opened(data_dir) as old:
            target.check_target(new_dir, data_dir, old.folders)
            _check_capacities(old.saved, shards)
            tables = list(stored_tables(old))
            with target.building(new_dir) as staging:
                folders = [labels.shard_folder(staging, index) for index in range(shards)]
                for folder in folders:
                    folder.mkdir()
                has_weights = _copy_weights(old.folders, folders)
                copied = _copy_tables(tables, folders, progress)
                _write_catalogues(old.saved, folders)
            return Copied(len(old.folders), copied, has_weights)
    except OSError as error:
        raise ReplayError(
            f"can't reshard {data_dir} into {new_dir}: {error}. The source is as it was. Put that "
            f"right, and run the same command again"
        ) from None


def _check_capacities(saved: Saved, shards: int) -> None:
    for table in saved.catalogue.tables(saved.configured).values():
        try:
            check_table(table, shards)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"{error}. Choose fewer shards, or first raise its capacity in the old cluster"
            ) from None


def _copy_tables(
    tables: list[StoredTable], folders: list[Path], progress: Progress
) -> list[CopiedTable | CopiedQueue]:
    sizes = [sum(stored.file_bytes) for stored in tables]
    bar = progress.add_task("Resharding", total=sum(sizes))

    def copy(stored: StoredTable, file_bytes: int) -> CopiedTable | CopiedQueue:
        table = stored.table
        if stored.spec(len(folders)).traits.queue:
            queue = copy_queue(stored, folders)
            progress.advance(bar, file_bytes)
            return CopiedQueue(table.name, sum(map(len, queue.stages)), queue.size)
        scratch = folders[0].parent
        ring = RingCopy(stored, scratch, lambda done: progress.advance(bar, done * file_bytes))
        steps, capacity = ring.run(folders), table.capacity if stored.is_in_catalogue else None
        return CopiedTable(table.name, steps, ring.episodes, capacity)

    copied = list(map(copy, tables, sizes))
    progress.update(bar, total=1, completed=1)
    return copied


def _copy_weights(old: list[Path], new: list[Path]) -> bool:
    """The newest version that any shard has. False if none has any."""

    def load(folder: Path) -> HeldWeights | None:
        return WeightsFile(folder / WEIGHTS, salvage=False).load()

    newest = max(filter(None, map(load, old)), key=lambda held: held.header.version, default=None)
    if newest is not None:
        for folder in new[:_WEIGHTS_COPIES]:
            WeightsFile(folder / WEIGHTS, salvage=False).save(newest)
    return newest is not None


def _write_catalogues(old: Saved, folders: list[Path]) -> None:
    """A timeline of their own keeps the new shards from joining old ones, or another copy's."""
    entries = {
        name: entry.but(decider=entry.decider % len(folders))
        for name, entry in old.catalogue.entries.items()
    }
    catalogue = old.catalogue.but(timeline=secrets.token_hex(16), entries=entries, tasks={})
    for index, folder in enumerate(folders):
        write_catalogue(folder, old.but(catalogue=catalogue))
        tables = [path.name for path in folder.glob("table-*")]
        labels.write_label(folder, index, len(folders), tables)
        sync_path(folder)
