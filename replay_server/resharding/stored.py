"""Which tables a source holds, and the settings under which their files can be read."""

import base64
import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replay_common.arrays import Array
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.paths import dotted
from replay_common.pictures import PictureField
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_server.catalogue import Catalogue
from replay_server.config import Table, spec_of
from replay_server.core.records import Buffers, Code
from replay_server.resharding.source import Source
from replay_server.storage import labels, layout
from replay_server.storage.change_log import stored_schema
from replay_server.storage.files import StoredRecord, read_records
from replay_server.storage.restore import NONSENSE
from replay_server.storage.ring.changes import RATIO

_ANY_CAPACITY = 2**53


@dataclass
class StoredTable:
    table: Table
    is_in_catalogue: bool  # if not, `table` has only the settings that its files show
    catalogue: Catalogue
    parts: list[Path]  # by shard. A shard that never opened the table lacks its folder.

    @property
    def folder_name(self) -> str:
        return self.parts[0].name

    @property
    def epoch(self) -> int:
        """A part whose own is lower has yet to be cleared."""
        return self.catalogue.entry(self.table.name).epoch

    @property
    def file_bytes(self) -> list[int]:
        return [sum(path.stat().st_size for path in part.glob("*")) for part in self.parts]

    def spec(self, shards: int) -> TableSpec:
        return spec_of(self.table, shards, self.catalogue.entry(self.table.name).id)

    def keys_to_delete(self, shard: int) -> Iterator[Array]:
        """Of each deletion that this shard had yet to apply."""
        for task in self.catalogue.tasks.values():
            if (task.kind, task.name) == ("delete", self.table.name) and shard in task.left:
                yield np.frombuffer(base64.b64decode(task.left[shard]), "<i8")


def stored_tables(source: Source) -> Iterator[StoredTable]:
    """All that have files and were not dropped, whether the last config had them or not."""
    catalogue = source.saved.catalogue
    known = {
        labels.table_folder(name, catalogue.entry(name).id): table
        for name, table in catalogue.tables(source.saved.configured).items()
    }
    for name in sorted({path.name for each in source.folders for path in each.glob("table-*")}):
        parts = [folder / name for folder in source.folders]
        if name in known:
            yield StoredTable(known[name], True, catalogue, parts)
        elif not _was_dropped(name, catalogue) and (table := _table_in(parts)):
            yield StoredTable(table, False, catalogue, parts)


def _was_dropped(folder: str, catalogue: Catalogue) -> bool:
    """Judged by the folder's name alone, since its files may be half deleted."""
    return any(
        folder.startswith(labels.table_folder(name, 0))
        and (entry.dropped or folder != labels.table_folder(name, entry.id))
        for name, entry in catalogue.entries.items()
    )


def schemas_in(parts: list[Path], code: Code = Code.SCHEMA) -> Iterator[Schema]:
    for buffers in _records(parts, code):
        with contextlib.suppress(*NONSENSE):  # The restore reports it.
            yield stored_schema(buffers[-1])


def _table_in(parts: list[Path]) -> Table | None:
    """From the files alone. None if the table stopped before its first snapshot."""
    if not any(path.stat().st_size for part in parts for path in _record_files(part)):
        return None
    try:
        state = json.loads(bytes(next(_records(parts, Code.STATE))[0]))
        settings = state["settings"] | _field_settings(parts)
        for _, _, ratio in (each for each in _records(parts, Code.LEDGER) if len(each) == 3):
            samples_per_insert, settings["min_size"] = RATIO.unpack(ratio)
            settings["samples_per_insert"] = samples_per_insert or None
        return Table(state["name"], capacity=_ANY_CAPACITY, **settings)
    except (*NONSENSE, TypeError, InvalidInputError):
        raise ReplayError(
            f"{parts[0] / layout.SNAPSHOT} is missing or damaged, so the table's settings are not "
            f"known. Put back a copy, or first serve what is sound with --salvage"
        ) from None


def _field_settings(parts: list[Path]) -> dict[str, Any]:
    """`ragged` is not needed: it only tells actors which type to give a field."""
    schemas = [*schemas_in(parts), *schemas_in(parts, Code.STAGE_SCHEMA)]
    pictures = [f for schema in schemas for f in schema.fields if isinstance(f, PictureField)]
    written = {
        number
        for buffers in _records(parts, Code.WRITE_BACK)
        for number in np.frombuffer(buffers[1], "<u8").tolist()
    }
    settings: dict[str, Any] = {
        "jpeg": sorted({dotted(field.path) for field in pictures}),
        "mutable": sorted(dotted(schemas[0].fields[number].path) for number in written),
    }
    return settings | ({"jpeg_quality": pictures[0].quality} if pictures else {})


def _record_files(part: Path) -> list[Path]:
    return [*part.glob(layout.SNAPSHOT), *layout.journals_in(part).values()]


def _records(parts: list[Path], code: Code) -> Iterator[Buffers]:
    for path in (path for part in parts for path in _record_files(part)):
        for record in read_records(path, only=[code]):
            if isinstance(record, StoredRecord):
                yield record.buffers
