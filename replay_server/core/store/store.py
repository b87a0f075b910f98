"""The rows of every field, oldest out first."""

from collections.abc import Callable, Iterable

import numpy as np

from replay_common.arrays import Array, Rows
from replay_common.chunks import Chunks
from replay_common.drawn import Outputs
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import RUN, ChunkedSteps, Name, Steps
from replay_server.core.records import Buffers
from replay_server.core.store.columns import BlobColumn, ChunkColumn, column_for
from replay_server.core.store.deleted import Deleted
from replay_server.core.store.filed import Filed, FiledColumn, decode_filed
from replay_server.core.store.ring import Move, Ring
from replay_server.core.store.segments import Segments

Break = tuple[int, int, int]  # a sender, its name for an episode, and the number of a step
# Gives memory for rows of this shape that a learner can read as it is, or else None.
Lend = Callable[[tuple[int, ...]], Rows | None]
Adapt = Callable[[int, Array, Chunks | None], tuple[Array, Chunks | None]]  # for a field's number


class Store:
    """Plain items, which belong to no episode. `EpisodeStore` adds the links between steps."""

    slot_bytes = 0  # apart from the cells

    def __init__(self, schema: Schema, spec: TableSpec, ring: Ring, segments: Segments) -> None:
        self.schema, self.ring, self._segments = schema, ring, segments
        self.columns = [
            FiledColumn(spec.codec(field), ring, segments)
            if spec.is_filed(field)
            else column_for(spec.codec(field), spec.is_mutable(field), ring)
            for field in schema.fields
        ]
        self.filed = {n: c for n, c in enumerate(self.columns) if isinstance(c, FiledColumn)}
        self.adapt: Adapt | None = None  # while records are restored, whose form may be another
        self._chunked = {n: c for n, c in enumerate(self.columns) if isinstance(c, ChunkColumn)}
        self._varying = [column for column in self.columns if isinstance(column, BlobColumn)]
        self.open: dict[Name, int] = {}  # the entry of each open episode
        self.expected_breaks: set[Break] = set()  # while a snapshot is being restored
        # Slots that an eviction made the first held of their episode, and the last ones of episodes
        # that were truncated. Which steps are drawable near them changes. The indexes empty these.
        self.new_starts: list[Array] = []
        self.truncated_ends: list[Array] = []
        self.written: set[int] = set()  # the fields that have been written back
        self.deleted = Deleted(ring.rows)

    @property
    def chunk_bytes(self) -> int:
        return sum([column.chunk_bytes for column in self.columns])

    @property
    def filed_bytes(self) -> int:
        return sum([column.filed_bytes for column in self.filed.values()])

    @property
    def bytes(self) -> int:
        return len(self.ring) * self.ring.bytes_per_slot + self.chunk_bytes

    @property
    def raw_bytes(self) -> int:
        """About what the steps would take as users have them."""
        pairs = zip(self.schema.fields, self.columns, strict=True)
        return sum(
            len(self.ring) * field.row_bytes or column.filed_bytes or column.chunk_bytes
            for field, column in pairs
        )

    @property
    def episodes(self) -> int:
        """How many have a step in the ring, open or finished."""
        return 0

    def append(self, steps: Steps, order: Array | None) -> Array:
        """Stores steps that there is room for, in this order. Returns their slots."""
        return self._write(steps.rest, order, steps.count)

    def write_back(self, positions: Array, fields: dict[int, Rows]) -> None:
        """Into those of these steps that are held. Of repeated ones the last wins."""
        held = self.ring.holds(positions)
        slots, is_all = self.ring.slot_of(positions[held]), held.all()
        for number, rows in fields.items():
            self.columns[number].cells[slots] = rows if is_all else rows[held]
        self.written |= fields.keys()

    def truncate(self, names: list[Name]) -> None:
        """Ends those of these episodes that are open."""

    def breaks(self) -> list[Break]:
        """Where each episode that is held without its start begins."""
        return []

    def evict(self, slots: Array) -> None:
        """`slots` are those of the oldest steps."""
        for column in self.columns:
            column.evict(slots)
        self.deleted.evict(slots)
        self.ring.tail += len(slots)

    def whole(self, slots: Array) -> tuple[Array, list[Name]]:
        """All that must be deleted with these steps: the slots, and the episodes that are open."""
        return np.unique(slots), []

    def move(self, move: Move) -> None:
        for column in self.columns:
            column.cells = move.column(column.cells)
        slots = move.slots(np.flatnonzero(self.deleted.flags))
        self.deleted.flags = np.zeros(move.ring.rows, bool)
        self.deleted.flags[slots] = True
        self.ring = move.ring

    def read(self, start: int, stop: int) -> Steps:
        """The steps at these positions, as `append` would take them."""
        cells = [self.ring.read(column.cells, start, stop) for column in self.columns]
        return Steps(stop - start, [], cells)

    def steps_within(
        self, start: int, stop: int, room: int, measure: Callable[[BlobColumn, Array], Array]
    ) -> int:
        """How many of these steps, from the first, have at most `room` bytes of blobs: 1 or more.

        `measure` is a method of `BlobColumn`, and decides how a value that steps share counts.
        """
        if not self._varying:
            return stop - start
        slots = self.ring.slots_between(start, stop)
        sizes = [measure(column, column.cells[slots]) for column in self._varying]
        return max(int(np.sum(sizes, axis=0).cumsum().searchsorted(room, "right")), 1)

    def steps_filed_within(self, start: int, stop: int, room: int) -> int:
        """The same for the bytes that they have in segments."""
        if not self.filed:
            return stop - start
        return self.steps_within(start, stop, room, lambda each, cells: each.filed_shares(cells))

    def rows(
        self,
        part: str,
        addresses: Array,
        numbers: Iterable[int] | None = None,
        lend: Lend | None = None,
    ) -> Outputs:
        return {
            (part, number): self._take(number, addresses, lend)
            for number in (self.schema.numbers.get(part, ()) if numbers is None else numbers)
        }

    def _take(self, number: int, addresses: Array, lend: Lend | None) -> Array:
        cells = self.columns[number].cells
        out = lend((*addresses.shape, cells.shape[1])) if lend and cells.ndim > 1 else None
        return cells.take(addresses, 0, out, "clip")

    def take_in(self, packed: ChunkedSteps) -> Steps:
        """Keeps the chunks. The steps that it returns must be appended, or released."""
        steps, chunks = packed.steps, packed.chunks
        fields = [(cells, chunks.get(number)) for number, cells in enumerate(steps.columns)]
        if self.adapt is not None:
            fields = [self.adapt(number, *field) for number, field in enumerate(fields)]
        for number, column in self.filed.items():  # first, since a full disk must change nothing
            fields[number] = column.file(*fields[number])
        pairs = zip(self.columns, fields, strict=True)
        return steps.with_columns([each.take_in(*field) for each, field in pairs])

    def release(self, steps: Steps, but: Steps | None = None) -> None:
        """Lets go of steps that will never be appended."""
        for number, cells in enumerate(steps.columns):
            if but is not None:
                self.columns[number].share(but.columns[number])
            self.columns[number].release(cells)

    def hand_out(self, steps: Steps) -> ChunkedSteps:
        """The reverse of `take_in`, though the store still holds the steps."""
        outputs: Outputs = {("", number): cells for number, cells in enumerate(steps.columns)}
        chunks = self.hand_out_drawn(outputs)
        return ChunkedSteps(steps.with_columns(list(outputs.values())), chunks)

    def hand_out_drawn(self, outputs: Outputs) -> dict[int, Chunks]:
        """The chunks that these cells need, each once. Changes the cells to refer to them."""
        found = {}
        for number, column in self._chunked.items():
            if labels := [label for label in outputs if label[1] == number]:
                cells, found[number] = column.hand_out([outputs[label] for label in labels])
                outputs.update(zip(labels, cells, strict=True))
        return found

    def load(self, chunks: dict[int, Chunks]) -> None:
        """Reads the blobs of those that are filed, and waits for the disk."""
        for number, each in chunks.items():
            if isinstance(each, Filed):
                chunks[number] = each.holding(self._segments.read(each.references))

    def merge_copies(self, steps: Steps) -> None:
        """A snapshot's slices can share a chunk. Call this on each, to keep it only once."""
        earlier = self._slots_before(steps)
        for number, cells in enumerate(steps.columns):
            self.columns[number].merge_copies(cells, steps.first_rows(number), earlier)

    def encode(self, position: int, steps: Steps) -> Buffers:
        buffers: Buffers = [np.array([position, steps.count, *self.filed], "<u8")]
        buffers += [b"" if each is None else each for each in (steps.runs, steps.stamps)]
        for column, cells in zip(self.columns, steps.columns, strict=True):
            buffers += column.encode(cells)
        return buffers

    def decode(self, buffers: Buffers) -> tuple[int, ChunkedSteps]:
        remaining, split = iter(buffers), self.schema.obs_fields
        position, count, *filed = np.frombuffer(next(remaining), "<u8").tolist()
        runs, stamps = np.frombuffer(next(remaining), RUN), np.frombuffer(next(remaining), "<i8")
        lengths = runs["length"].tolist() if self.schema.episodic else [count]
        if sum(lengths) != count or min(lengths, default=0) < 1 or len(stamps) not in (0, count):
            raise ValueError("its runs don't add up to its steps")
        decoders = [decode_filed if n in filed else c.decode for n, c in enumerate(self.columns)]
        fields = [
            decode(remaining, count + len(runs) if number < split else count)
            for number, decode in enumerate(decoders)
        ]
        cells = [cells for cells, _ in fields]
        steps = Steps(count, cells[:split], cells[split:])
        steps.runs, steps.stamps = runs if len(runs) else None, stamps if len(stamps) else None
        return position, ChunkedSteps(
            steps, {n: each for n, (_, each) in enumerate(fields) if each}
        )

    def _slots_before(self, steps: Steps) -> Array:
        """For each run, the slot of the step that it follows, or 0. Items make one run."""
        return self.ring.slot_of(np.array([self.ring.head - 1])) * bool(len(self.ring))

    def _write(self, fields: list[Array], order: Array | None, count: int) -> Array:
        ring = self.ring
        for column, cells in zip(self.columns, fields, strict=True):
            ring.write(column.cells, ring.head, cells if order is None else cells.take(order, 0))
        ring.advance(count)
        return ring.slots_between(ring.head - count, ring.head)
