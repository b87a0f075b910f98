"""One table as the service sees it: each request is checked, journaled, applied and answered."""

import asyncio
import functools
import time
from collections.abc import Callable

from replay_client import InvalidInputError, limits
from replay_client.data.schema import Schema
from replay_client.data.spec import draw_bytes
from replay_client.data.steps import Insertion
from replay_client.views import View
from replay_client.wire import replay_pb2 as pb
from replay_client.wire.draws import read_view
from replay_client.wire.inserts import read_insertion, read_updates
from replay_client.wire.schemas import write_schema
from replay_client.wire.versions import PROTOCOL
from replay_server.core.episodes import Name
from replay_server.core.indexes import Window
from replay_server.core.state import TableState
from replay_server.core.table import TableShard
from replay_server.service.ages import Ages
from replay_server.service.budget import SMALL_BATCH_BYTES, Budget
from replay_server.service.framing import Parts, write_drawn
from replay_server.service.gate import Gate
from replay_server.service.meters import Histogram, round_numbers
from replay_server.service.presence import Presence
from replay_server.storage.disk import Disk, DiskError

_LATENCY_BOUNDS = round_numbers(-4, 1)  # seconds
_MAX_HEARD_COUNT = 1 << 60  # leaves room to count on, in messages and in files


class HostedTable:
    def __init__(
        self, state: TableState, disk: Disk, budget: Budget, stir_peers: Callable[[], None]
    ) -> None:
        self.state, self.spec, self.disk = state, state.spec, disk
        self.gate = Gate(state)
        self.turns = self.updates = 0
        self.ages = Ages(state)
        self.latencies = {
            kind: Histogram(_LATENCY_BOUNDS) for kind in ("insert", "sample", "update")
        }
        self._budget, self._stir_peers = budget, stir_peers
        self._schema_bytes = b""
        self.presence = Presence(state, self._dismiss)
        budget.watch(state, disk.record_counters)

    def adopt(self, schema: Schema) -> TableShard:
        """The table, which keeps the schema that it has, if any."""
        if self.state.table is None:
            self.state.table = self.state.prepare(schema)
            self.disk.record_schema()
        return self.state.table

    def _dismiss(self, writer: int, names: list[Name]) -> bool:
        now = time.time()
        if not self.disk.record_dismissal(writer, now):
            return False
        self.state.dismiss(writer, now, names)
        self._grew(self.state.priorities.highest, self.state.inserted)
        return True

    async def insert(self, writer: int, request: pb.InsertRequest, raw: bytes) -> pb.Refusal | None:
        """Raises if nothing was stored. Returns a refusal if steps were dropped, or not synced."""
        state, table = self.state, self.state.table
        assert table is not None
        refusal, start = None, time.perf_counter()
        if not state.has_seen(writer, request.sequence):
            insertion = read_insertion(request, table.schema, self.spec, writer)
            await self.disk.keep_up()
            if insertion.packed is not None:
                held_from = time.perf_counter()
                await self.gate.admit_insert()
                start += time.perf_counter() - held_from
            # The writer may have sent it again meanwhile, on a new stream.
            if not state.has_seen(writer, request.sequence):
                refusal = self._apply(table, insertion, raw)
        try:
            await self.disk.confirm()
        except DiskError as error:
            refusal = refusal or pb.Refusal(code=pb.Refusal.NO_ROOM)
            refusal.reason += ". The others" if refusal.steps else f"{request.steps.count:,} steps"
            refusal.reason += f" are in the table, but may not survive a power cut: {error}"
        self.latencies["insert"].add(time.perf_counter() - start)
        return refusal

    def _apply(self, table: TableShard, insertion: Insertion, raw: bytes) -> pb.Refusal | None:
        state, steps, refused, now = self.state, None, {}, time.time()
        if insertion.packed is not None:
            state.check_open_episodes(insertion.packed.steps)
            steps = table.store.take_in(insertion.packed)
            if table.unfinished:
                refused = table.unfinished.too_large(
                    steps, self._budget.room_for_open_episodes(state)
                )
        try:
            self.disk.record_insert(insertion.writer, refused, now, raw)
        except BaseException:
            if steps is not None:
                table.store.release(steps)
            raise
        highest, inserted = state.priorities.highest, state.inserted
        state.insert(insertion, steps, refused, now)
        self._grew(highest, inserted)
        if not refused:
            return None
        room = (
            f"room for {table.ring.slots:,} steps and {state.max_bytes:,} bytes, by its share of "
            f"capacity and max_bytes"
        )
        if others := len(table.open_episodes):
            room += f", and its {others:,} other open episodes have to share those bytes"
        if taken := state.max_bytes - self._budget.room_for_open_episodes(state):
            room += f", of which other tables' open episodes take {taken:,}"
        reason = self.spec.too_long(max(refused.values()), room)
        return pb.Refusal(code=pb.Refusal.INVALID, reason=reason, steps=sum(refused.values()))

    def _grew(self, highest: float, inserted: int) -> None:
        """The arguments are from before the change."""
        if self.state.inserted > inserted:
            self.ages.arrived(inserted, self.state.newest[0])
        self._budget.enforce(self.state)
        self.disk.record_counters()
        self.gate.grew()
        filling = inserted < self.spec.min_size  # peers must know, in case this shard is lost
        if self.spec.samples_per_insert or filling or self.state.priorities.highest > highest:
            self._stir_peers()

    def update(self, updates: pb.Updates) -> int:
        """Returns how many keys were stale."""
        state = self.state
        keys, priorities = read_updates(updates, self.spec)
        highest, stale = state.priorities.highest, len(keys)
        if state.table is not None:
            if state.table.masses is not None:
                self.disk.record_updates(keys, priorities)
            stale = state.table.update(keys, priorities)
        self.updates += len(keys)
        state.stale_updates += stale
        self.disk.record_counters()
        if state.priorities.highest > highest:
            self._stir_peers()
        return stale

    async def draw(self, draw: pb.Draw, response: pb.SampleResponse) -> Parts:
        """Fills in all of `response` but what was drawn, which it returns."""
        parts: Parts = []
        state, spec, table, mass = self.state, self.spec, self.state.table, 0.0
        view = read_view(draw.view)
        spec.check_draw(view, draw.count, draw.distinct)
        if table is not None:
            view = spec.resolve(view, table.schema)
            check_size = functools.partial(self._check_size, table.schema, view, draw.chunks)
            check_size(draw.count)
            while (index := table.indexes.get(Window.of(view))) is None:
                await asyncio.sleep(0)
            mass = index.tree.total
        if draw.count:
            size = state.size + sum(
                min(inserted, spec.share(shard))
                for shard, inserted in enumerate(state.ledger.inserted)
                if shard != state.shard
            )
            size, lead = (spec.capacity, 0.0) if draw.admitted else (size, state.lead)
            if shortfall := spec.shortfall(size, mass, draw.count * draw.distinct, lead):
                response.shortfall = shortfall.reason
            elif table is not None and index is not None:
                drawn, steps = table.draw(index, view, draw.count, draw.distinct, check_size)
                if not draw.chunks:
                    drawn.unpack()
                sent = sum(sum(map(len, each.blobs)) for each in drawn.chunks.values())
                limits.within("bytes of chunks in one batch", sent, limits.MAX_BATCH_BYTES)
                self._budget.check_batch(sent)
                parts = write_drawn(pb.SampleResponse, drawn, self._schema(table))
                self.ages.drew(drawn.keys, time.time())
                self._drew(steps)
        status = response.status
        status.mass, status.size, status.full = mass, state.size, state.evicted > 0
        status.version = self.gate.version
        status.inserted.extend(state.ledger.inserted)
        status.sampled.extend(state.ledger.credited)
        return parts

    def _check_size(self, schema: Schema, view: View | None, packed: bool, count: int) -> None:
        size = count * draw_bytes(view, schema)
        if size > SMALL_BATCH_BYTES:
            limits.within("bytes in one batch", size, limits.MAX_BATCH_BYTES)
            self._budget.check_batch(
                count * draw_bytes(view, schema, self.spec) if packed else size
            )

    def _drew(self, steps: int) -> None:
        self.state.count_sampled(steps)
        self.disk.record_counters()
        if self.spec.samples_per_insert:
            self.gate.drew()
            self._stir_peers()

    def last(self) -> pb.LastResponse:
        table = self.state.table
        response = pb.LastResponse(version=self.gate.version)
        if table is not None and len(table.ring):
            response.time, response.writer, response.tally = self.state.newest
            drawn = table.newest()
            drawn.unpack()
            response.MergeFromString(
                b"".join(write_drawn(pb.LastResponse, drawn, self._schema(table)))
            )
        return response

    def info(self) -> pb.InfoResponse:
        state = self.state
        counters = ["size", "bytes", "inserted", "sampled", "evicted", "stale_updates", "dropped"]
        return pb.InfoResponse(
            **{name: getattr(state, name) for name in counters},
            capacity=self.spec.share(state.shard),
            episodes=state.table.episodes if state.table else 0,
            waiting=self.gate.waiting(),
            lead=state.lead if self.spec.samples_per_insert else 0,
            protocol=PROTOCOL,
        )

    def tell(self, news: pb.News.Table) -> None:
        ledger = self.state.ledger
        news.highest_priority = self.state.priorities.highest
        news.inserted.extend(ledger.inserted)
        news.sampled.extend(ledger.sampled)
        news.ratio.samples_per_insert, news.ratio.min_size = ledger.ratio
        news.ratio.inserted.extend(ledger.origin.inserted)
        news.ratio.sampled.extend(ledger.origin.sampled)

    def hear(self, news: pb.News.Table) -> None:
        priorities, ledger = self.state.priorities, self.state.ledger
        for counts in (news, news.ratio) if news.HasField("ratio") else (news,):
            if not len(counts.inserted) == len(counts.sampled) == self.spec.shards:
                raise InvalidInputError(f"news must have counts for {self.spec.shards} shards")
            most = max(*counts.inserted, *counts.sampled)
            limits.within("a count of steps", most, _MAX_HEARD_COUNT)
        if priorities.highest < news.highest_priority <= self.spec.max_priority:
            priorities.highest = news.highest_priority
        inserted, lead = sum(ledger.inserted), ledger.lead
        ledger.merge(news.inserted, news.sampled)
        if news.HasField("ratio"):  # which a shard of protocol 1 doesn't tell
            ledger.origin.merge(news.ratio.inserted, news.ratio.sampled)
            if (news.ratio.samples_per_insert, news.ratio.min_size) != ledger.ratio:
                ledger.restart_ratio()
        self.disk.record_ledger()
        self.gate.drew()
        if sum(ledger.inserted) > inserted or ledger.lead > lead:
            self.gate.grew()

    def _schema(self, table: TableShard) -> bytes:
        self._schema_bytes = self._schema_bytes or write_schema(table.schema).SerializeToString()
        return self._schema_bytes
