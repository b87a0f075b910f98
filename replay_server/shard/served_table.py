"""One table as a shard serves it: each request is checked, logged, applied and answered."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay_common import draws, limits
from replay_common.arrays import Array, Rows
from replay_common.drawn import Drawn
from replay_common.draws import Shortfall
from replay_common.errors import ReplayError
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import Insertion, Name, Steps, names_of
from replay_common.views.choice import Choice, Paths, choose
from replay_common.views.view import View
from replay_server.core import altering
from replay_server.core.store.store import Lend
from replay_server.core.table import TableShard
from replay_server.shard.absence import Absence
from replay_server.shard.budget import SMALL_BATCH_BYTES, Budget
from replay_server.shard.pages import packed_page
from replay_server.shard.served import Served
from replay_server.shard.waiting import Waiting
from replay_server.storage.change_log import Change, ChangeLog, DiskError
from replay_server.storage.ring.changes import (
    Clear,
    Delete,
    Dismiss,
    Insert,
    Select,
    SetSchema,
    Truncate,
    UpdatePriorities,
    WriteBack,
)


class InsertResult(NamedTuple):
    waited: float  # seconds, for the ratio
    error: ReplayError | None  # why some steps were not stored, or not synced to the disk
    refused_steps: int


class DrawRequest(NamedTuple):
    """`Draw` in replay.proto explains these."""

    view: View | None
    size: int
    distinct: bool = False
    admitted: bool = False
    chunks: bool = False
    fields: Paths = ()
    newest: int = 0
    lend: Lend | None = None


class DrawResult(NamedTuple):
    mass: float  # of all that the view can draw here
    drawn: Drawn | None = None
    shortfall: Shortfall | None = None


class ServedTable(Served[TableShard]):
    def __init__(self, table: TableShard, changes: ChangeLog, budget: Budget) -> None:
        super().__init__(table, changes, budget)
        self.table = table
        self.waiting = Waiting(table)
        self.absence = Absence(table, self.dismiss)
        self.turns = 0
        self.on_news: Callable[[], None] = lambda: None  # that other shards should hear soon
        self.on_arrival: Callable[[int], None] = lambda first_position: None
        budget.watch(table, lambda: self.changes.append_counters())

    def declare(self, schema: Schema) -> Schema:
        """The table's schema, which is this one if it had none."""
        if not self.table.schema:
            change = SetSchema(schema)
            change.apply(self.table)  # first, since the table may refuse it
            self.changes.append_soon(change)
        return self.table.schema

    async def insert(self, insertion: Insertion, request: bytes) -> InsertResult:
        """Raises if nothing was stored. `request` is what the log keeps."""
        senders, sent = self.table.senders, (insertion.sender, insertion.sequence)
        waited, refused = 0.0, {}
        if not senders.has_applied(*sent):
            await self.changes.keep_up()
            if insertion.packed is not None:
                waited = await self.waiting.wait_for_ratio()
            if not senders.has_applied(*sent):  # it may have come again meanwhile, on a new stream
                try:
                    refused = self._apply(insertion, request)
                except ReplayError:
                    self._truncate_ended(insertion)
                    raise
        error: ReplayError | None = self._too_large(max(refused.values())) if refused else None
        try:
            await self.changes.confirm()
        except DiskError as cause:
            count = insertion.packed.steps.count if insertion.packed else 0
            stored = f"{error}. The others" if error else f"{count:,} steps"
            reason = f"{stored} are in the table, but may not survive a power cut: {cause}"
            error = type(error or cause)(reason)
        return InsertResult(waited, error, sum(refused.values()))

    def _apply(self, insertion: Insertion, request: bytes) -> dict[Name, int]:
        """Returns the episodes that were too large, and their lengths."""
        table, steps, refused = self.table, None, {}
        if insertion.packed is not None:
            table.check_room(insertion.packed)
            steps = table.store.take_in(insertion.packed)
            refused = table.intake.too_large(steps, self._budget.room_for_open_episodes(table))
        change = Insert(insertion, steps, refused, time.time(), request)
        try:
            self.changes.append(change)
        except BaseException:
            if steps is not None:
                table.store.release(steps)
            raise
        self._grow(change)
        return refused

    def _truncate_ended(self, refused: Insertion) -> None:
        """Its sender takes some episodes to be over, and will never speak of them again."""
        names = [(refused.sender, name) for name in refused.truncated]
        if refused.packed and (runs := refused.packed.steps.runs) is not None:
            names += names_of(runs[runs["ending"] != 0])
        if names := [name for name in names if name in self.table.intake.open_episodes]:
            self.changes.append_soon(change := Truncate(refused.sender, time.time(), names))
            self._grow(change)

    def _too_large(self, length: int) -> ReplayError:
        table = self.table
        most = table.spec.max_file_bytes or table.max_bytes
        room = (
            f"room for {table.ring.slots:,} steps and {most:,} bytes, by its share of "
            f"capacity and max_bytes"
        )
        if others := len(table.intake.open_episodes):
            room += f", and its {others:,} other open episodes have to share those bytes"
        taken = table.max_bytes - self._budget.room_for_open_episodes(table)
        if taken and not table.spec.max_file_bytes:
            room += f", of which other tables keep {taken:,}"
        return self.spec.too_long(length, room)

    def dismiss(self, sender: int, episodes: list[Name]) -> None:
        """Raises DiskError if that has to wait."""
        self.changes.append(change := Dismiss(sender, time.time(), episodes))
        self._grow(change)

    def _grow(self, change: Change[TableShard]) -> None:
        table = self.table
        highest, inserted = table.selector.highest, table.inserted
        change.apply(table)
        if table.inserted > inserted:
            self.on_arrival(inserted)
        self._budget.enforce(table)
        self.changes.append_counters()
        self.waiting.grew()
        # While it fills, the others must know, in case this shard is lost.
        filling = inserted - table.first < self.spec.min_size
        if self.spec.ratio or filling or table.selector.highest > highest:
            self.on_news()

    async def update(self, keys: Array, priorities: Array) -> int:
        """Returns how many keys were stale, as `write_back` does."""
        change = UpdatePriorities(keys, self.table.keys.positions(keys), priorities)
        return await self._update(change, has_effect=self.spec.traits.prioritized)

    async def write_back(self, keys: Array, fields: dict[int, Rows]) -> int:
        await self.changes.keep_up()  # as an insert does, since these can be as large
        return await self._update(WriteBack(self.table.keys.positions(keys), fields), True)

    async def _update(self, change: UpdatePriorities | WriteBack, has_effect: bool) -> int:
        """A full disk stops no learner: see `changes.trouble`."""
        table, highest = self.table, self.table.selector.highest
        if has_effect:
            with contextlib.suppress(DiskError):
                self.changes.append(change)
            change.apply(table)
        stale = len(change.positions) - int(np.count_nonzero(table.holds(change.positions)))
        table.stale_updates += stale
        self.changes.append_counters()
        if table.selector.highest > highest:
            self.on_news()
        with contextlib.suppress(DiskError):
            await self.changes.confirm()
        return stale

    async def draw(self, request: DrawRequest) -> DrawResult:
        table, spec, count = self.table, self.spec, request.size
        draws.check_draw(spec, request.view, count, request.distinct, request.newest)
        if not table.schema:
            return DrawResult(0, shortfall=self._shortfall(request, 0))
        view = draws.resolve_view(spec, request.view, table.schema)
        choice = choose(view, table.schema, request.fields)
        check_size = functools.partial(self._check_size, choice, request.chunks)
        check_size(count)
        while (index := table.indexes.get(view.window)) is None:
            await asyncio.sleep(0)  # other requests go on while it is built
        mass = (drawable := table.drawable(index, request.newest)).urn.total
        if (shortfall := self._shortfall(request, mass)) or not count:
            return DrawResult(mass, shortfall=shortfall)

        drawn, steps = table.draw(
            drawable, view, count, request.distinct, check_size, choice.gathered, request.lend
        )
        packed = self._sent_as_chunks(drawn, request.chunks)
        if table.schema.varying:
            size = (steps if view.length_varies else count) * view.cost(choice.step)
            limits.within(
                "bytes in one batch", size + drawn.decoded_bytes(), limits.MAX_BATCH_BYTES
            )
        sent = drawn.chunk_bytes(packed)
        limits.within("bytes of chunks in one batch", sent, limits.MAX_BATCH_BYTES)
        self._budget.check_batch(sent)
        table.count_sampled(steps)
        self.changes.append_counters()
        if spec.ratio:
            self.waiting.drew()
            self.on_news()
        await self.changes.fetch(drawn.chunks)
        drawn.unpack(drawn.chunks.keys() - packed)
        return DrawResult(mass, drawn)

    async def last(self) -> Drawn:
        drawn = self.table.last()
        await self.changes.fetch(drawn.chunks)
        drawn.unpack(drawn.chunks.keys() - drawn.schema.varying)
        return drawn

    async def read_page(self, start: int, stop: int) -> tuple[Steps | None, int]:
        page, stop = packed_page(self.table, start, stop)
        if page is None:
            return None, stop
        await self.changes.fetch(page.chunks)
        return page.unpack(self.table.schema), stop

    def _sent_as_chunks(self, drawn: Drawn, compressed: bool) -> list[int]:
        """A disk table has chunks even of fields that travel plain."""
        fields = {number: drawn.schema.fields[number] for number in drawn.chunks}
        return [
            number
            for number, field in fields.items()
            if field.varies or (compressed and self.spec.codec(field).rows_per_chunk)
        ]

    def _shortfall(self, request: DrawRequest, mass: float) -> Shortfall | None:
        table, spec = self.table, self.spec
        if not request.size:
            return None
        size, lead = spec.capacity, 0.0
        if not request.admitted:  # so judge the cluster by what the other shards have told
            others = [each for each in enumerate(table.ledger.inserted) if each[0] != table.shard]
            size = table.size + sum(min(inserted, spec.share(shard)) for shard, inserted in others)
            lead = table.ledger.lead
        return draws.shortfall(spec, size, mass, request.size if request.distinct else 0, lead)

    def _check_size(self, choice: Choice, packed: bool, count: int) -> None:
        size = count * choice.view.cost(choice.step)
        if size > SMALL_BATCH_BYTES:
            limits.within("bytes in one batch", size, limits.MAX_BATCH_BYTES)
            sent = choice.step_bytes(self.spec if packed else None)
            self._budget.check_batch(count * choice.view.cost(sent))

    # What an admin does.

    def check(self, spec: TableSpec, max_bytes: int) -> None:
        altering.move_for(self.table, spec, max_bytes)

    def alter(self, spec: TableSpec, max_bytes: int) -> None:
        self.check(spec, max_bytes)
        if (selection := altering.selection(spec)) != altering.selection(self.spec):
            self._change(Select(selection))
        altering.set_limits(self.table, spec, max_bytes)
        self._changed()

    def clear(self, epoch: int) -> None:
        self._change(Clear(epoch))
        self._changed()

    def delete(self, keys: Array) -> int:
        change = Delete(*altering.to_delete(self.table, keys))
        if len(change.positions):
            self._change(change)
            self._changed()
        return len(change.positions)

    def close(self) -> None:
        self.absence.close()

    def _change(self, change: Change[TableShard]) -> None:
        self.changes.append_soon(change)
        change.apply(self.table)

    def _changed(self) -> None:
        if not self.is_dropped:
            self._budget.enforce(self.table)
        self.changes.append_counters()
        self.waiting.grew()
        self.waiting.drew()
