"""Reads a table's files in order, and tells a torn end from damage."""

import abc
import contextlib
import json
import logging
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

from cramjam import DecompressionError
from google.protobuf.message import DecodeError
from pydantic import ValidationError

from replay_common.errors import InvalidInputError, ReplayError
from replay_common.wire.versions import UnknownFieldError
from replay_server.core.records import Code
from replay_server.storage import layout
from replay_server.storage.change_log import T
from replay_server.storage.files import (
    Damage,
    LaterFormatError,
    StoredRecord,
    read_records,
    sync_path,
)
from replay_server.storage.journal import Journal

log = logging.getLogger("replay_server")

_PROGRESS_EVERY = 2.0  # seconds
# What a record with a sound checksum but the wrong contents can raise.
NONSENSE = (
    ValueError,
    LookupError,
    ArithmeticError,
    StopIteration,
    struct.error,
    DecodeError,
    DecompressionError,
)
_MARKS = {Code.BEGIN, Code.EARLIER_SYNCED, Code.STATE, Code.END}  # they say nothing of the table
_NEED_SETTINGS = {Code.SCHEMA, Code.STAGE_SCHEMA, Code.WRITE_BACK}  # which may have changed
_COMMON = "name", "settings", "generation"  # entries of a state, in every format

S = TypeVar("S", bound=layout.State)


class Restore(abc.ABC, Generic[T, S]):
    def __init__(
        self, directory: Path, table: T, salvage: bool, state: type[S], settings: layout.Settings
    ) -> None:
        """Checks that the table's settings fit its files."""
        self.directory, self.table, self._salvage = directory, table, salvage
        self._journals = layout.journals_in(directory)
        self.damaged: list[Path] = []
        self._unsound: list[Path] = []  # journals that followed a part that a power cut took
        self._generation, self._length = 0, 0  # where the journal is to go on
        self.journal_bytes = 0
        self.state = self._read_state(state, settings)
        self._done = self._total = 0
        self._told = time.monotonic()

    def _read_state(self, kind: type[S], settings: layout.Settings) -> S | None:
        path = self.directory / layout.SNAPSHOT
        if not path.exists():
            others = [*self._journals.values(), *layout.blocks_in(self.directory)]
            if any(other.stat().st_size for other in others):
                self._damage(path, "is missing")
            return None
        first = next(read_records(path), None)
        try:
            if not isinstance(first, StoredRecord) or first.code != Code.STATE:
                raise ValueError
            entries = json.loads(bytes(first.buffers[0]))
            # Another kind of table has other entries, so its settings are compared first.
            common = layout.State.model_validate({n: entries[n] for n in _COMMON})
            conflicts = self._conflicts(common.settings, settings)
            state = None if conflicts else kind.model_validate(entries)
        except (*NONSENSE, TypeError) as error:
            faults = error.errors() if isinstance(error, ValidationError) else []
            if faults and all(fault["type"] == "extra_forbidden" for fault in faults):
                what = f"has the entry {faults[0]['loc'][0]!r}, from a later format"
                raise LaterFormatError(path, what) from None
            self._damage(path, "is damaged at its start")
            return None
        for name in conflicts:
            stored, now = common.settings.get(name), settings.get(name)
            raise InvalidInputError(
                f"table {common.name!r} was stored with {name} {stored!r}, and can't be "
                f"opened with {name} {now!r}. Nothing in {self.directory} was changed: go "
                f"back to {stored!r}, or use another table name or data_dir"
            )
        return state

    def _conflicts(self, stored: layout.Settings, now: layout.Settings) -> list[str]:
        """The settings that have changed, and must not."""
        return [name for name in now | stored if stored.get(name) != now.get(name)]

    def run(self) -> None:
        """Changes no file."""
        start = time.monotonic()
        read = set(self.directory.iterdir()) - set(layout.segments_in(self.directory).values())
        self._total = sum(file.stat().st_size for file in read)
        self._read()
        if size := self.table.size:
            name, took = self.table.spec.name, time.monotonic() - start
            log.info("table %r: restored %s steps in %.1f s", name, f"{size:,}", took)

    @abc.abstractmethod
    def _read(self) -> None:
        """Applies the snapshot's records, and then calls `_read_journals`."""

    @abc.abstractmethod
    def _load(self, record: StoredRecord) -> None:
        """Puts one record into the table."""

    def _is_torn(self, record: StoredRecord) -> bool:
        """Whether a record that is whole, but was not synced, lacks something in another file."""
        return False

    def open_journal(self) -> Journal:
        """Call this once every table has been read, since it changes files."""
        layout.set_aside(self._unsound)
        for path in layout.journals_in(self.directory).values():
            sync_path(path)
        if self.damaged:  # a new snapshot will replace them all
            return Journal(self.directory, self._generation + 1, 0)
        return Journal(self.directory, self._generation, self._length)

    def _whole_file(self, path: Path) -> Iterator[StoredRecord]:
        if not path.is_file():
            self._damage(path, "is missing")
            return
        last: StoredRecord | Damage | None = None
        for last in self._records(path):
            if isinstance(last, Damage):
                self._damage(path, f"is damaged at byte {last.offset:,}")
            else:
                yield last
        if not isinstance(last, Damage) and (last is None or last.code != Code.END):
            self._damage(path, "is cut short")

    def _read_journals(self) -> None:
        if self.state is None and not self._journals:
            return
        first = min(self._journals) if self.state is None else self.state.generation
        synced = synced_place(self.directory / layout.SYNCED)
        last = max([first, *self._journals, min(synced[0], max(self._journals, default=0) + 1)])
        for generation in range(first, last + 1):
            path = self.directory / layout.journal_name(generation)
            self._generation, self._length, torn = generation, 0, False
            if generation not in self._journals:
                self._damage(path, "is missing")
                continue
            for item in self._records(path):
                if isinstance(item, StoredRecord):
                    if torn := (generation, item.end) > synced and self._is_torn(item):
                        break
                    self._apply(path, item)
                    self._length = item.end
                elif item.at_end:
                    torn = True
                else:
                    self._damage(path, f"is damaged at byte {item.offset:,}")
            self.journal_bytes += self._length
            later = [self._journals[each] for each in self._journals if each > generation]
            if generation == synced[0] and self._length < synced[1]:
                self._damage(path, f"is damaged or cut short at byte {self._length:,}")
                continue
            if not torn and not (later and self._length < _length_before(later[0])):
                continue
            if generation < synced[0] or any(map(_vouches_for_earlier, later)):
                self._damage(path, f"is damaged or cut short at byte {self._length:,}")
                continue
            log.warning(
                "%s ends in a torn record at byte %s, as after a crash or a power cut. "
                "It is dropped%s",
                path,
                f"{self._length:,}",
                ", with the little that was written after it" if later else "",
            )
            self._unsound = later
            return

    def _records(self, path: Path) -> Iterator[StoredRecord | Damage]:
        before = self._done
        for item in read_records(path):
            yield item
            if isinstance(item, StoredRecord):
                self._done = before + item.end
            if time.monotonic() - self._told > _PROGRESS_EVERY:
                self._told = time.monotonic()
                name, percent = self.table.spec.name, 100 * self._done // self._total
                log.info("table %r: restoring, %d%% of %.0f MB", name, percent, self._total / 1e6)

    def _apply(self, path: Path, record: StoredRecord) -> None:
        try:
            if record.code not in _MARKS:
                self._load(record)
        except UnknownFieldError as error:
            raise LaterFormatError(path, f"has a schema from a later format ({error})") from None
        except NONSENSE as error:
            if record.code in _NEED_SETTINGS and isinstance(error, InvalidInputError):
                raise InvalidInputError(  # the file is sound
                    f"the stored steps don't fit the table's settings: {error}. Nothing in "
                    f"{self.directory} was changed: go back to the earlier settings, or use "
                    f"another table name or data_dir"
                ) from None
            self._damage(path, f"is damaged before byte {record.end:,} ({error})")

    def _damage(self, path: Path, what: str) -> None:
        if not self._salvage:
            raise ReplayError(
                f"{path} {what}. Nothing was changed. Put back a copy of the data directory, or "
                f"start from what is sound with --salvage (salvage=True)"
            )
        log.warning("%s %s; going on with what is sound", path, what)
        self.damaged.append(path)


def synced_place(note: Path) -> tuple[int, int]:
    """The generation and the length that the journal is known to have had on the disk."""
    first = next(read_records(note), None) if note.is_file() else None
    if isinstance(first, StoredRecord) and first.code == Code.SYNCED:
        with contextlib.suppress(*NONSENSE):
            generation, length = layout.JOURNAL_PLACE.unpack(first.buffers[0])
            return generation, length
    return 0, 0


def _length_before(journal: Path) -> int:
    """How long the journal before this one was, if this one says."""
    first = next(read_records(journal), None)
    if isinstance(first, StoredRecord) and first.code == Code.BEGIN and first.buffers:
        return int.from_bytes(first.buffers[0], "little")
    return 0


def _vouches_for_earlier(journal: Path) -> bool:
    records = read_records(journal)
    return any(
        isinstance(each, StoredRecord) and each.code == Code.EARLIER_SYNCED for each in records
    )
