"""A filed field: its chunks are in segments, and only references to them are in memory."""

from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_128_digest

from replay_common.arrays import Array
from replay_common.chunks import Chunks
from replay_common.codecs import Codec, Plain
from replay_server.core.records import Buffers
from replay_server.core.store.columns import ROW_BITS, BlobColumn
from replay_server.core.store.pool import Pool
from replay_server.core.store.ring import Ring
from replay_server.core.store.segments import REFERENCE, Segments


class Filed(Chunks):
    """Chunks whose blobs have yet to be read."""

    def __init__(self, references: Array) -> None:
        super().__init__([], references["rows"].astype(np.int64))
        self.references = references

    @property
    def sizes(self) -> Array:
        sizes: Array = self.references["size"].astype(np.int64)
        return sizes

    def holding(self, blobs: list[bytes]) -> Chunks:
        return Chunks(blobs, self.rows)


def digests_of(blobs: list[bytes], rows: Array) -> list[bytes]:
    """The rows count too: the same bytes could be one raw row, or two that were compressed."""
    return list(map(xxh3_128_digest, blobs, rows.tolist()))


def decode_filed(buffers: Iterator[memoryview], count: int) -> tuple[Array, Filed]:
    row_numbers = np.frombuffer(next(buffers), "<i8").reshape(count)
    return row_numbers, Filed(np.frombuffer(next(buffers), REFERENCE).copy())


class FiledColumn(BlobColumn):
    """Equal chunks are written once, and known by their digests, which also show up damage.

    That covers the observation that each run repeats, as well as a value that many steps have.
    """

    overhead = 230  # with its reference, and its place in `_numbers`

    def __init__(self, codec: Codec, ring: Ring, segments: Segments) -> None:
        super().__init__(codec, ring)
        self._codec, self._segments = codec, segments
        self._chunks = Pool(reference=REFERENCE, rows=np.uint8, owned=np.int32)
        self._numbers: dict[bytes, int] = {}  # of the chunks, by their digests

    @property
    def references(self) -> Array:
        """By the chunks' numbers. An unused one is all zeros."""
        return self._chunks["reference"]

    def file(self, cells: Array, chunks: Chunks | None) -> tuple[Array, Filed]:
        """Writes the chunks that it doesn't have. If that fails, nothing has changed."""
        if isinstance(chunks, Filed):  # as a restore brings them
            return cells, chunks
        if chunks is None:  # plain rows
            chunks = Chunks(list(map(np.ndarray.tobytes, cells)), np.ones(len(cells), np.int64))
            cells = np.arange(1, len(cells) + 1)
        digests = digests_of(chunks.blobs, chunks.rows)
        references = np.zeros(len(digests), REFERENCE)
        references["size"], references["rows"] = chunks.sizes, chunks.rows
        references["digest"] = np.frombuffer(b"".join(digests), "V16")
        seen: dict[bytes, int] = {}
        firsts = np.fromiter(map(seen.setdefault, digests, range(len(digests))), np.int64)
        held = np.fromiter(map(self._numbers.get, digests, [0] * len(digests)), np.int64)
        references[held != 0] = self.references[held[held != 0]]
        is_new = (held == 0) & (firsts == np.arange(len(firsts))) & (references["size"] > 0)
        if new := np.flatnonzero(is_new).tolist():
            places = self._segments.write(list(map(chunks.blobs.__getitem__, new)))
            references["origin"][new] = references["place"][new] = places
        return cells, Filed(references[firsts])

    def take_in(self, cells: Array, chunks: Chunks | None) -> Array:
        assert isinstance(chunks, Filed)
        table, references, rows = self._chunks, chunks.references, chunks.rows
        fresh, digests = table.allocate(len(rows)), references["digest"].tolist()
        numbers = np.fromiter(map(self._numbers.setdefault, digests, fresh.tolist()), np.int64)
        is_new = numbers == fresh
        table.free(fresh[~is_new])
        table["rows"][numbers] = rows
        self.chunk_bytes += int(is_new.sum()) * self.overhead
        # A salvage can meet a value that was written again after its eviction, which it has lost.
        taken = is_new | (references["origin"] > self.references["origin"][numbers])
        changed, once = np.unique(numbers[taken], return_index=True)
        self.repoint(changed, references[taken][once])
        every_row = np.repeat((numbers << ROW_BITS) - (np.cumsum(rows) - rows), rows)
        stored: Array = np.append(0, every_row + np.arange(len(every_row)))[cells]
        self.share(stored)
        return stored

    def repoint(self, numbers: Array, references: Array) -> None:
        """These distinct chunks are now to be found elsewhere."""
        earlier = self.references[numbers]
        self._segments.hold(references)
        self._segments.release(earlier)
        self.filed_bytes += int(references["size"].sum()) - int(earlier["size"].sum())
        self.references[numbers] = references

    def blank(self, numbers: Array) -> None:
        """Makes these chunks read as zeros, or as empty values, under digests that nothing has."""
        references, field = self.references[numbers], self._codec.field
        list(map(self._numbers.pop, references["digest"].tolist()))
        digests = list(map(xxh3_128_digest, map(np.void.tobytes, references)))
        self._numbers.update(zip(digests, numbers.tolist(), strict=True))
        references["digest"] = np.frombuffer(b"".join(digests), "V16")
        references["origin"] = references["place"] = 0
        references["size"] = 0 if field.varies else references["rows"] * field.row_bytes
        self.repoint(numbers, references)

    def are_in(self, cells: Array, numbers: Array) -> Array:
        """Whether each cell is in one of these chunks."""
        return np.isin(cells >> ROW_BITS, numbers)

    def still_holds(self, numbers: Array, references: Array) -> Array:
        """Whether each of these chunks still has its number, which is given again once it goes."""
        origins = self.references["origin"][numbers.clip(max=len(self.references) - 1)]
        held: Array = (origins == references["origin"]) & (numbers < len(self.references))
        return held

    def _free(self, numbers: Array) -> None:
        if len(numbers):
            list(map(self._numbers.pop, self.references["digest"][numbers].tolist()))
            self.repoint(numbers, np.zeros(len(numbers), REFERENCE))
            self.chunk_bytes -= len(numbers) * self.overhead
            self._chunks.free(numbers)

    def _handed_out(self, numbers: Array, rows: Array) -> Filed:
        return Filed(self.references[numbers])

    def sizes(self, cells: Array) -> Array:
        return np.zeros(len(cells), np.int64)

    def value_sizes(self, cells: Array) -> Array:
        references = self.references[cells >> ROW_BITS]
        sizes: Array = references["size"].astype(np.int64) // np.maximum(references["rows"], 1)
        return sizes

    def filed_shares(self, cells: Array) -> Array:
        numbers = cells >> ROW_BITS
        owners = np.maximum(self._chunks["owned"][numbers], 1)
        shares: Array = self.references["size"][numbers] / owners
        return shares

    def encode(self, cells: Array) -> Buffers:
        [row_numbers], chunks = self.hand_out([cells])
        assert isinstance(chunks, Filed)
        return [row_numbers, chunks.references]

    def decode(self, buffers: Iterator[memoryview], count: int) -> tuple[Array, Chunks | None]:
        """From a record that was written while the field was in memory."""
        if isinstance(self._codec, Plain):
            rows = np.frombuffer(next(buffers), np.uint8)
            return rows.reshape(count, self._codec.cell_bytes), None
        return super().decode(buffers, count)
