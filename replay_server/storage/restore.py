"""Reads a table's files in order, and tells a torn end from damage. It changes no file."""

import contextlib
import logging
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from pydantic import ValidationError

from replay_client import InvalidInputError, ReplayError
from replay_client.wire.versions import UnknownFieldError
from replay_server.core.state import TableState
from replay_server.storage import layout
from replay_server.storage.records import Damage, Kind, LaterFormatError, Record, read_records
from replay_server.storage.replay import Fit, Replay

log = logging.getLogger("replay_server")

_PROGRESS_EVERY = 2.0  # seconds
# What a record with a sound checksum but the wrong contents can raise.
_NONSENSE = (ValueError, LookupError, ArithmeticError, StopIteration, struct.error, DecodeError)


class Restore:
    def __init__(self, directory: Path, state: TableState, salvage: bool, fit: Fit) -> None:
        """Checks that the table's settings fit its files."""
        self.directory, self.state, self._salvage = directory, state, salvage
        self._replay = Replay(state, fit)
        self._journals = layout.journals_in(directory)
        self.damaged: list[Path] = []
        self.unsound: list[Path] = []  # journals that followed a part that a power cut took
        self.generation, self.length = 0, 0  # where the journal is to go on
        self.journal_bytes = 0
        self.snapshot = self._read_state()
        self._done = self._total = 0
        self._told = time.monotonic()

    def _read_state(self) -> layout.Snapshot | None:
        path = self.directory / layout.SNAPSHOT
        if not path.exists():
            others = [*self._journals.values(), *layout.blocks_in(self.directory)]
            if any(other.stat().st_size for other in others):
                self._damage(path, "is missing")
            return None
        first = next(read_records(path), None)
        try:
            if not isinstance(first, Record) or first.kind != Kind.STATE:
                raise ValueError
            snapshot = layout.Snapshot.model_validate_json(bytes(first.parts[0]))
        except _NONSENSE as error:
            faults = error.errors() if isinstance(error, ValidationError) else []
            if faults and all(fault["type"] == "extra_forbidden" for fault in faults):
                what = f"has the entry {faults[0]['loc'][0]!r}, from a later format"
                raise LaterFormatError(path, what) from None
            self._damage(path, "is damaged at its start")
            return None
        for name, now in layout.fixed_settings(self.state).items():
            if (stored := snapshot.settings.get(name)) != now:
                raise InvalidInputError(
                    f"table {snapshot.name!r} was stored with {name} {stored!r}, and can't be "
                    f"opened with {name} {now!r}. Nothing in {self.directory} was changed: go "
                    f"back to {stored!r}, or use another table name or data_dir"
                )
        return snapshot

    def run(self) -> None:
        start, snapshot, path = time.monotonic(), self.snapshot, self.directory / layout.SNAPSHOT
        if snapshot is None:
            self._replay.overlapping = True
            blocks, first = layout.blocks_in(self.directory), min(self._journals, default=0)
        else:
            blocks, first = [self.directory / name for name in snapshot.blocks], snapshot.generation
            self._replay.breaks = set(snapshot.breaks)
            self._replay.evicted = max(snapshot.counters[0], self._last_evicted(first))
        self._total = sum(file.stat().st_size for file in self.directory.iterdir())
        for block in blocks:
            for record in self._whole_file(block):
                self._apply(block, record)
        if snapshot is not None:
            # The schema comes second, and is needed first if there were no blocks.
            due = True
            for record in self._whole_file(path):
                if due and record.kind not in (Kind.STATE, Kind.SCHEMA):
                    self._replay.snapshot(snapshot)
                    due = False
                self._apply(path, record)
        self._replay.breaks = set()
        if snapshot is not None or self._journals:
            self._read_journals(first)
        self._replay.finish()
        if self.state.inserted:
            name, size, took = self.state.spec.name, self.state.size, time.monotonic() - start
            log.info("table %r: restored %s steps in %.1f s", name, f"{size:,}", took)

    def _last_evicted(self, generation: int) -> int:
        """Looks ahead, as far as the journal is sound."""
        evicted = 0
        with contextlib.suppress(*_NONSENSE):
            for record in read_records(self._journals[generation], only=Kind.COUNTERS):
                if isinstance(record, Damage):
                    break
                evicted = layout.COUNTERS.unpack(record.parts[0])[0]
        return min(evicted, layout.MAX_COUNT)

    def _whole_file(self, path: Path) -> Iterator[Record]:
        if not path.is_file():
            self._damage(path, "is missing")
            return
        last: Record | Damage | None = None
        for last in self._records(path):
            if isinstance(last, Damage):
                self._damage(path, f"is damaged at byte {last.offset:,}")
            else:
                yield last
        if not isinstance(last, Damage) and (last is None or last.kind != Kind.END):
            self._damage(path, "is cut short")

    def _read_journals(self, first: int) -> None:
        synced = _synced_place(self.directory / layout.SYNCED)
        last = max([first, *self._journals, min(synced[0], max(self._journals, default=0) + 1)])
        for generation in range(first, last + 1):
            path = self.directory / layout.journal_name(generation)
            self.generation, self.length, torn = generation, 0, False
            if generation not in self._journals:
                self._damage(path, "is missing")
                continue
            for item in self._records(path):
                if isinstance(item, Record):
                    self._apply(path, item)
                    self.length = item.end
                elif item.at_end:
                    torn = True
                else:
                    self._damage(path, f"is damaged at byte {item.offset:,}")
            self.journal_bytes += self.length
            later = [self._journals[each] for each in self._journals if each > generation]
            if generation == synced[0] and self.length < synced[1]:
                self._damage(path, f"is damaged or cut short at byte {self.length:,}")
                continue
            if not torn and not (later and self.length < _length_before(later[0])):
                continue
            if generation < synced[0] or any(map(_vouches_for_earlier, later)):
                self._damage(path, f"is damaged or cut short at byte {self.length:,}")
                continue
            log.warning(
                "%s ends in a torn record at byte %s, as after a crash or a power cut. "
                "It is dropped%s",
                path,
                f"{self.length:,}",
                ", with the little that was written after it" if later else "",
            )
            self.unsound = later
            return

    def _records(self, path: Path) -> Iterator[Record | Damage]:
        before = self._done
        for item in read_records(path):
            yield item
            if isinstance(item, Record):
                self._done = before + item.end
            if time.monotonic() - self._told > _PROGRESS_EVERY:
                self._told = time.monotonic()
                name, percent = self.state.spec.name, 100 * self._done // self._total
                log.info("table %r: restoring, %d%% of %.0f MB", name, percent, self._total / 1e6)

    def _apply(self, path: Path, record: Record) -> None:
        try:
            self._replay.apply(record)
        except UnknownFieldError as error:
            raise LaterFormatError(path, f"has a schema from a later format ({error})") from None
        except _NONSENSE as error:
            if record.kind == Kind.SCHEMA and isinstance(error, InvalidInputError):
                raise  # the file is sound, but max_bytes is now too small for it
            self._damage(path, f"is damaged before byte {record.end:,} ({error})")

    def _damage(self, path: Path, what: str) -> None:
        if not self._salvage:
            raise ReplayError(
                f"{path} {what}. Nothing was changed. Put back a copy of the data directory, or "
                f"start from what is sound with --salvage (salvage=True)"
            )
        log.warning("%s %s; going on with what is sound", path, what)
        self.damaged.append(path)
        self._replay.salvaging = True


def _synced_place(note: Path) -> tuple[int, int]:
    """The generation and the length that the journal is known to have had on the disk."""
    first = next(read_records(note), None) if note.is_file() else None
    if isinstance(first, Record) and first.kind == Kind.SYNCED:
        with contextlib.suppress(*_NONSENSE):
            generation, length = layout.JOURNAL_PLACE.unpack(first.parts[0])
            return generation, length
    return 0, 0


def _length_before(journal: Path) -> int:
    """How long the journal before this one was, if this one says."""
    first = next(read_records(journal), None)
    if isinstance(first, Record) and first.kind == Kind.BEGIN and first.parts:
        return int.from_bytes(first.parts[0], "little")
    return 0


def _vouches_for_earlier(journal: Path) -> bool:
    records = read_records(journal)
    return any(isinstance(each, Record) and each.kind == Kind.EARLIER_SYNCED for each in records)
