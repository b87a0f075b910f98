"""The rows of every field, oldest out first."""

import dataclasses

import numpy as np

from replay_client.data.arrays import Array
from replay_client.data.schema import Schema
from replay_client.data.spec import TableSpec
from replay_client.data.steps import PackedSteps, Steps
from replay_server.core.chunk_pool import ChunkPool
from replay_server.core.ring import Ring


class Store:
    """Plain items. A column holds rows of bytes, or for a large field, references to chunks."""

    def __init__(self, schema: Schema, spec: TableSpec, ring: Ring) -> None:
        self.schema, self.ring = schema, ring
        self.pool = ChunkPool()
        self.chunked = [number for number, each in enumerate(schema.fields) if spec.chunked(each)]
        self.columns = [
            ring.column(np.int64) if spec.chunked(field) else ring.column(np.uint8, field.row_bytes)
            for field in schema.fields
        ]

    @property
    def bytes(self) -> int:
        return len(self.ring) * self.ring.bytes_per_slot + self.pool.bytes

    def append(self, steps: Steps, order: Array | None) -> Array:
        """Stores steps that there is room for, those at `order` first. Returns their slots."""
        return self._write(steps.rest, order, steps.count)

    def evict(self, count: int) -> None:
        ring = self.ring
        for number in self.chunked:
            self.pool.release(ring.read(self.columns[number], ring.tail, ring.tail + count))
        ring.tail += count

    def read(self, start: int, stop: int) -> Steps:
        """The steps at these positions, as `append` would take them."""
        columns = [self.ring.read(column, start, stop) for column in self.columns]
        return Steps(stop - start, [], columns)

    def take_in(self, packed: PackedSteps) -> Steps:
        """Turns row numbers into references. The steps must then be appended, or released."""
        steps = packed.steps
        columns = steps.obs + steps.rest
        for number, chunks in packed.chunks.items():
            references, used = self.pool.add(chunks), columns[number] - 1
            columns[number] = references[used]
            if len(used) < len(references):
                self.pool.release(np.delete(references, used))
        return _with_columns(steps, columns)

    def rejoin_chunks(self, steps: Steps) -> None:
        """Call this before appending steps that were read from a store in slices.

        A chunk that two slices share comes with both, and is to be held once.
        """
        assert steps.runs is None
        if len(self.ring):
            self._rejoin_chunks(steps, self.ring.slot_of(np.array([self.ring.head - 1])))

    def _rejoin_chunks(self, steps: Steps, earlier: Array) -> None:
        """`earlier` has the slot of the step before each run, or before the first item."""
        lengths = np.array([steps.count]) if steps.runs is None else steps.runs["length"]
        for number in self.chunked:
            rows = lengths + (number < len(steps.obs))
            references = (steps.obs + steps.rest)[number]
            self.pool.rejoin(references, np.cumsum(rows) - rows, self.columns[number][earlier])

    def hand_out(self, steps: Steps) -> PackedSteps:
        """Turns references into row numbers, in chunks that outlive any eviction."""
        chunks, columns = {}, steps.obs + steps.rest
        for number in self.chunked:
            chunks[number], [columns[number]] = self.pool.collect([columns[number]])
        return PackedSteps(_with_columns(steps, columns), chunks)

    def release(self, steps: Steps) -> None:
        """Lets go of steps that will never be appended."""
        columns = steps.obs + steps.rest
        for number in self.chunked:
            self.pool.release(columns[number])

    def _write(self, columns: list[Array], order: Array | None, count: int) -> Array:
        ring = self.ring
        for column, rows in zip(self.columns, columns, strict=True):
            ring.write(column, ring.head, rows if order is None else rows.take(order, axis=0))
        ring.advance(count)
        return ring.slots_between(ring.head - count, ring.head)


def _with_columns(steps: Steps, columns: list[Array]) -> Steps:
    return dataclasses.replace(steps, obs=columns[: len(steps.obs)], rest=columns[len(steps.obs) :])
