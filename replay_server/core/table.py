"""One shard's part of a table: an intake, a store, a selector and indexes, kept in step."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np

from replay_common import limits
from replay_common.arrays import Array
from replay_common.drawn import Drawn, Label, Outputs
from replay_common.draws import step_view
from replay_common.errors import InvalidInputError
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import ChunkedSteps, Insertion, Name, Steps, names_of
from replay_common.views.choice import only
from replay_common.views.view import Reader, View
from replay_server.core.intake.direct import Direct
from replay_server.core.intake.intake import Intake
from replay_server.core.keys import Keys
from replay_server.core.kinds import PARTS
from replay_server.core.ledger import Ledger
from replay_server.core.reader import TableReader
from replay_server.core.records import (
    NUMBER,
    Buffers,
    Code,
    Encoded,
    Loaders,
    Relocate,
    decode_tuples,
    encode_tuples,
)
from replay_server.core.select.indexes import INDEX_BYTES, Index, Indexes, draw_slots
from replay_server.core.select.selector import Urn
from replay_server.core.senders import Senders
from replay_server.core.store.columns import BlobColumn
from replay_server.core.store.deleted import Deleted
from replay_server.core.store.episodes import EpisodeStore
from replay_server.core.store.memory import Heap
from replay_server.core.store.ring import MAX_SLOTS, Ring
from replay_server.core.store.segments import Segments
from replay_server.core.store.store import Lend, Store

NO_LIMIT = 1 << 62  # of bytes


class Drawable(NamedTuple):
    """It is good until the table changes."""

    urn: Urn
    oldest: int  # the position from which steps may be drawn


def _store_type(schema: Schema) -> type[Store]:
    return EpisodeStore if schema.episodic else Store


def slots_for(schema: Schema, spec: TableSpec, shard: int, max_bytes: int) -> int:
    """As many as the capacity asks for, unless that many steps could never fit in max_bytes."""
    least = INDEX_BYTES + _store_type(schema).slot_bytes + PARTS[spec.kind][1].slot_bytes
    least += sum(map(spec.least_memory, schema.fields))
    if least > max_bytes:
        raise InvalidInputError(
            f"one step of table {spec.name!r} takes {least:,.0f} bytes or more, but a "
            f"shard's share of max_bytes is {max_bytes:,}"
        )
    return min(spec.share(shard), int(max_bytes / least), MAX_SLOTS)


class TableShard:
    """Until `set_schema` it is an empty table with no fields."""

    def __init__(
        self, spec: TableSpec, shard: int, max_bytes: int, rng: np.random.Generator
    ) -> None:
        self.spec, self.shard, self.max_bytes, self._rng = spec, shard, max_bytes, rng
        self.schema, self.ring = Schema({}), Ring(1)
        self.segments = Segments()  # a restore puts the files in its place
        self.store = Store(self.schema, spec, self.ring, self.segments)
        self.intake: Intake = Direct(self.store)
        self.selector = PARTS[spec.kind][1](spec, self.ring)
        self.indexes = Indexes(self.store, self.selector)
        self.keys, self.ledger, self.senders = Keys(shard, spec.shards), Ledger(spec), Senders()
        self.sampled = self.stale_updates = 0
        self.newest = (0.0, 0, 0)  # the newest step's time of arrival, sender and tally
        self.epoch, self.first = spec.id, 0  # since it was last cleared, and the position then
        self._heap = Heap()

    def set_schema(self, schema: Schema) -> None:
        self.spec.check_schema(schema)
        ring = Ring(slots_for(schema, self.spec, self.shard, self.max_bytes))
        store = _store_type(schema)(schema, self.spec, ring, self.segments)
        selector = type(self.selector)(self.spec, ring)
        selector.highest = self.selector.highest  # which other shards may have told already
        self.schema, self.ring, self.store, self.selector = schema, ring, store, selector
        self.intake, self.indexes = PARTS[self.spec.kind][0](store), Indexes(store, selector)

    def begin_keys(self, entropy: int, time_ns: int) -> None:
        """Call this at each start, so that no key is given twice."""
        first = self.inserted if self.keys.starts else self.evicted  # a salvage renumbers all
        self.keys.begin(self.evicted, first, entropy)

    @property
    def inserted(self) -> int:
        return self.ring.head

    @property
    def evicted(self) -> int:
        return self.ring.tail

    @property
    def size(self) -> int:
        return len(self.ring) - self.store.deleted.held

    @property
    def bytes(self) -> int:
        """With one index, so that the figure depends on the steps alone."""
        return self.store.bytes + self.intake.bytes + int(len(self.ring) * INDEX_BYTES)

    @property
    def stored_bytes(self) -> int:
        """With what a disk table has in segments."""
        return self.bytes + self.store.filed_bytes

    @property
    def max_stored_bytes(self) -> int:
        """As `max_bytes` is the limit on memory, this is the one on `stored_bytes`."""
        if self.spec.storage == "disk":
            return self.spec.max_file_bytes or NO_LIMIT
        return self.max_bytes

    @property
    def footprint(self) -> int:
        """With the index of every view in use. This is what the limits hold."""
        return self.bytes + int(len(self.ring) * INDEX_BYTES * max(len(self.indexes) - 1, 0))

    # Writing.

    def check_room(self, packed: ChunkedSteps) -> None:
        """Refuses steps for which no eviction could make room."""
        if self.schema.varying:
            largest = packed.largest_values(self.schema.varying)
            limits.within("bytes in one item", largest, limits.MAX_ITEM_BYTES)
            limits.within("bytes in one item, given max_bytes", largest, self.max_stored_bytes)
        steps = packed.steps
        already = self.intake.open_episodes
        if steps.runs is not None and len(already) + len(steps.runs) > limits.MAX_OPEN_EPISODES:
            going = names_of(steps.runs[steps.runs["ending"] == 0])
            if any(name not in already for name in going):
                raise InvalidInputError(
                    f"open episodes on one shard: past the limit of {limits.MAX_OPEN_EPISODES:,}"
                )

    def insert(
        self, insertion: Insertion, steps: Steps | None, refused: Collection[Name], time: float
    ) -> None:
        """`steps` are the insertion's, after `store.take_in`."""
        sender, late, before = insertion.sender, insertion.late, self.inserted
        if late is not None:  # first, as if these priorities had come with their steps
            self.selector.note(late.priorities)
        if steps is not None:
            self._append_all(self.intake.add(steps, refused))
        if late is not None:
            self.reweigh(*self.selector.match_late(sender, late, steps))
        if insertion.truncated:
            self._truncate([(sender, name) for name in insertion.truncated])
        self._count_inserted(before, (time, sender, insertion.tally))
        self.senders.applied(sender, insertion.sequence)

    def unfinished_senders(self) -> dict[int, list[Name]]:
        """The senders that owe priorities or have open episodes, each with those episodes."""
        names: dict[int, list[Name]] = {sender: [] for sender in self.selector.awaited}
        for name in self.intake.open_episodes:
            names.setdefault(name[0], []).append(name)
        return names

    def dismiss(self, sender: int, time: float, names: list[Name] | None = None) -> None:
        """Truncates the episodes of a sender that is gone. Giving their `names` saves a search."""
        self.selector.awaited.pop(sender, None)
        deleted = self.store.deleted  # which also has episodes of which no step is held any more
        deleted.open = {name for name in deleted.open if name[0] != sender}
        if names is None:
            names = [name for name in self.intake.open_episodes if name[0] == sender]
        self.truncate(sender, time, names)

    def truncate(self, sender: int, time: float, names: list[Name]) -> None:
        before = self.inserted
        self._truncate(names)
        self._count_inserted(before, (time, sender, 0))

    def _truncate(self, names: list[Name]) -> None:
        self._append_all(self.intake.truncate(names))
        self.indexes.follow_episodes()

    def _count_inserted(self, before: int, newest: tuple[float, int, int]) -> None:
        if self.inserted > before:
            self.ledger.inserted[self.shard] += self.inserted - before
            self.newest = newest

    def _append_all(self, batches: Iterable[Steps]) -> None:
        for steps in batches:
            self.append(steps)
            self._note_heap()

    def append(self, steps: Steps) -> None:
        """Puts steps in the ring, evicting the oldest to make room."""
        ring = self.ring
        if steps.count > ring.slots:
            steps = self._skip_first(steps, steps.count - ring.slots)
        self.evict_to(ring.head + steps.count - ring.slots)
        order, priorities = steps.order(), steps.priorities
        if priorities is not None and order is not None:
            priorities = priorities[order]
        slots = self.store.append(steps, order)
        self.selector.added(slots, priorities)
        self.evict_to(ring.tail)  # the intake may not keep an episode whose start was skipped

    def _skip_first(self, steps: Steps, count: int) -> Steps:
        """Counts these steps as inserted and evicted, since the later ones would overwrite them."""
        if (order := steps.order()) is None:
            order = np.arange(steps.count)
        if steps.priorities is not None:
            self.selector.note(steps.priorities[order[:count]])
        later = steps.select(np.sort(order[count:]))
        self.store.release(steps, but=later)
        self.skip_to(self.ring.head + count)
        return later

    def reweigh(self, positions: Array, priorities: Array) -> None:
        """Sets the priorities of those of these steps that are held."""
        if np.count_nonzero(held := self.ring.holds(positions)) < len(positions):
            positions, priorities = positions[held], priorities[held]
        self.indexes.reweighed(self.selector.update(self.ring.slot_of(positions), priorities))

    def holds(self, positions: Array) -> Array:
        held = self.ring.holds(positions)
        if self.store.deleted.held:
            held &= ~self.store.deleted.flags[self.ring.slot_of(positions)]
        return held

    # Evicting.

    def skip_to(self, position: int) -> None:
        """Evicts everything, and goes on from `position`."""
        self.evict_to(self.ring.head)
        self.ring.head = self.ring.tail = position

    def evict_to(self, position: int) -> None:
        """Evicts all before `position`, and whatever the intake can't keep without that."""
        ring = self.ring
        position = self.intake.eviction_end(min(max(position, ring.tail), ring.head))
        if position > ring.tail:
            slots = ring.slots_between(ring.tail, position)
            self.store.evict(slots)
            self.selector.evicted(slots)
        self.indexes.follow_episodes()

    def trim(self, max_bytes: int) -> bool:
        """Evicts until the table fits, but keeps the steps that the intake spares.

        Returns whether it evicted any.
        """
        ring, tail, spared = self.ring, self.ring.tail, self.intake.spared_steps
        while (held := self.footprint) > max_bytes and len(ring) > spared:
            by_mean = min(len(ring) * (held - max_bytes) // held + 1, len(ring))
            excess = self.store.steps_within(
                ring.tail, ring.tail + by_mean, held - max_bytes, BlobColumn.shares
            )
            self.evict_to(min(ring.tail + excess, ring.head - spared))
        ring.release_unused()
        self._note_heap()
        return ring.tail > tail

    def _note_heap(self) -> None:
        self._heap.note(self.store.chunk_bytes + self.intake.bytes)

    # Drawing.

    def drawable(self, index: Index, newest: int = 0) -> Drawable:
        """All that the index can draw, or those among this shard's share of the `newest` steps."""
        ring = self.ring
        oldest = ring.head - self.spec.share(self.shard, newest) if newest else ring.tail
        if oldest <= ring.tail:
            return Drawable(index.urn, ring.tail)
        return Drawable(index.urn.part(list(ring.spans(oldest, ring.head))), oldest)

    def draw(
        self,
        drawable: Drawable,
        view: View,
        count: int,
        distinct: bool,
        check_steps: Callable[[int], None] = lambda steps: None,
        labels: frozenset[Label] | None = None,
        lend: Lend | None = None,
    ) -> tuple[Drawn, int]:
        """`count` draws, which there must be enough for, and how many steps they count as.

        If the view's length varies, `check_steps` may refuse the draws before they are gathered.
        With `labels`, no other output is gathered.
        """
        slots, probabilities = draw_slots(drawable.urn, self._rng, count, distinct)
        reader = self._reader(labels, drawable.oldest, lend)
        steps = view.count_steps(reader, slots)
        if view.length_varies:
            limits.within("steps in one batch", steps, limits.MAX_BATCH_STEPS)
            check_steps(steps)
        return self._drawn(only(view.gather(reader, slots), labels), slots, probabilities), steps

    def last(self) -> Drawn:
        ring, deleted = self.ring, self.store.deleted
        slots = ring.slot_of(np.array([ring.head - 1]))
        if deleted.flags[slots[0]]:
            behind = ring.read(deleted.flags, ring.tail, ring.head)[::-1].argmin()
            slots = ring.slot_of(np.array([ring.head - 1 - behind]))
        outputs = step_view(self.schema).gather(self._reader(None, self.ring.tail), slots)
        return self._drawn(outputs, slots, np.ones(1))

    def count_sampled(self, steps: int) -> None:
        self.sampled += steps
        self.ledger.sampled[self.shard] += steps

    def _reader(
        self, labels: frozenset[Label] | None, oldest: int, lend: Lend | None = None
    ) -> Reader:
        return cast(Reader, TableReader(self.store, self.keys, self._rng, labels, oldest, lend))

    def _drawn(self, outputs: Outputs, slots: Array, probabilities: Array) -> Drawn:
        chunks = self.store.hand_out_drawn(outputs)
        keys = self.keys.of(self.ring.position_of(slots))
        return Drawn(self.schema, outputs, chunks, keys, probabilities)

    # Saving and loading.

    def save(self) -> Iterator[Encoded]:
        """Records of the senders, selector and intake. Counters, rows and masses go separately."""
        lists = self.senders.sequences.items(), self.intake.open_episodes, self.senders.gaps
        yield Code.SENDERS, list(map(encode_tuples, lists))
        if (deleted := self.store.deleted).total:
            positions = self.ring.position_of(np.flatnonzero(deleted.flags))
            yield Code.DELETED, [NUMBER.pack(deleted.total), positions, encode_tuples(deleted.open)]
        yield from self.selector.save()
        yield from self.intake.save()

    def loaders(self) -> Loaders:
        own: Loaders = {Code.SENDERS: self._load_senders, Code.DELETED: self._load_deleted}
        return own | self.selector.loaders() | self.intake.loaders()

    def _load_deleted(self, buffers: Buffers, relocate: Relocate) -> None:
        positions, deleted = relocate(np.frombuffer(buffers[1], "<i8")), self.store.deleted
        deleted.add(self.ring.slot_of(np.unique(positions[self.ring.holds(positions)])))
        [deleted.total], deleted.open = NUMBER.unpack(buffers[0]), set(decode_tuples(buffers[2], 2))

    def _load_senders(self, buffers: Buffers, relocate: Relocate) -> None:
        # This record is newer than the journals that serve as blocks, so forget what they said.
        self.senders, self.store.deleted = Senders(), Deleted(self.ring.rows)
        self.selector.awaited.clear()
        self.senders.sequences.update(decode_tuples(buffers[0], 2))
        self.senders.gaps += decode_tuples(buffers[2], 3)
        # A block is written once, so it doesn't show that an episode was truncated afterwards.
        still_open = set(decode_tuples(buffers[1], 2))
        self.store.truncate([name for name in self.store.open if name not in still_open])
        self.indexes.follow_episodes()
