"""Columns: how a shard keeps one field. Its codec decides the type of its column."""

from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from replay_common.arrays import Array, as_objects, sizes_of
from replay_common.chunks import Chunks
from replay_common.codecs import Blobs, Codec, Compressed, Plain
from replay_server.core.records import Buffers
from replay_server.core.store.pool import Pool
from replay_server.core.store.ring import Ring

ROW_BITS = 4
_ROW_MASK = (1 << ROW_BITS) - 1
_CHUNK = {"blob": object, "size": np.int32, "rows": np.uint8, "owned": np.int32}


class Column:
    """A cell for each slot of the ring, and here each cell is its row.

    The rest of the shard copies cells and never looks inside them. Each cell that `take_in` gives
    has one owner, which must release it once.
    """

    chunk_bytes = 0  # held outside the ring
    filed_bytes = 0  # held outside memory

    def __init__(self, codec: Codec, ring: Ring) -> None:
        self.cells = ring.column(np.uint8, codec.cell_bytes)

    def take_in(self, cells: Array, chunks: Chunks | None) -> Array:
        """From cells as a codec gives them to cells as they are stored."""
        return cells

    def share(self, cells: Array) -> None:
        """Gives these cells one more owner each."""

    def release(self, cells: Array) -> None:
        pass

    def evict(self, slots: Array) -> None:
        pass

    def merge_copies(self, cells: Array, firsts: Array, earlier: Array) -> None:
        """Keeps once what `cells[firsts]` share with the cells in the `earlier` slots."""

    def bytes_by_run(self, cells: Array, firsts: Array, repeated: Array) -> Array | int:
        """What each run adds outside the ring. A `repeated` first row is held already."""
        return 0

    def encode(self, cells: Array) -> Buffers:
        return [cells]

    def decode(self, buffers: Iterator[memoryview], count: int) -> tuple[Array, Chunks | None]:
        return np.frombuffer(next(buffers), np.uint8).reshape(count, self.cells.shape[1]), None


class ChunkColumn(Column):
    """A cell is an int64, chunk << 4 | row, or 0 for zeros. A chunk goes with its last row."""

    overhead = 72  # bytes for each chunk: a bytes object, its allocation and its entry

    def __init__(self, codec: Codec, ring: Ring) -> None:
        self.cells = ring.column(np.int64)
        self._chunks = Pool(**_CHUNK)

    def take_in(self, cells: Array, chunks: Chunks | None) -> Array:
        assert chunks is not None
        table, count = self._chunks, len(chunks.blobs)
        numbers = table.allocate(count)
        sizes = np.fromiter(map(len, chunks.blobs), np.int64, count)
        table["blob"][numbers] = np.fromiter(chunks.blobs, object, count)
        table["size"][numbers] = sizes
        table["rows"][numbers] = chunks.rows
        self.chunk_bytes += int(sizes.sum()) + count * self.overhead
        firsts = np.cumsum(chunks.rows) - chunks.rows
        every_row = np.repeat((numbers << ROW_BITS) - firsts, chunks.rows)
        every_row += np.arange(len(every_row))
        used: Array = every_row[cells - 1]  # a record may have a row several times, or not at all
        chunk_of = np.repeat(np.arange(count), chunks.rows)
        table["owned"][numbers] = np.bincount(chunk_of[cells - 1], minlength=count)
        return used

    def hand_out(self, cells: list[Array]) -> tuple[list[Array], Chunks]:
        """The reverse of `take_in`. The chunks outlive any eviction."""
        flat = np.concatenate([[0], *(each.reshape(-1) for each in cells)])
        numbers, chunk_of = np.unique(flat >> ROW_BITS, return_inverse=True)
        rows = self._chunks["rows"][numbers].astype(np.int64)
        rows[0] = 1  # chunk 0 is the row of zeros
        row_numbers = (np.cumsum(rows) - rows)[chunk_of] + (flat & _ROW_MASK)
        parts = np.split(row_numbers[1:], np.cumsum([each.size for each in cells[:-1]], dtype=int))
        return (
            [part.reshape(each.shape) for part, each in zip(parts, cells, strict=True)],
            self._handed_out(numbers[1:], rows[1:]),
        )

    def _handed_out(self, numbers: Array, rows: Array) -> Chunks:
        return Chunks(self._chunks["blob"][numbers].tolist(), rows)

    def share(self, cells: Array) -> None:
        np.add.at(self._chunks["owned"], cells[cells != 0] >> ROW_BITS, np.int32(1))

    def release(self, cells: Array) -> None:
        table = self._chunks
        numbers, counts = np.unique(cells[cells != 0] >> ROW_BITS, return_counts=True)
        table["owned"][numbers] -= counts.astype(np.int32)
        self._free(numbers[table["owned"][numbers] == 0])

    def _free(self, numbers: Array) -> None:
        self.chunk_bytes -= int(self._chunks["size"][numbers].sum()) + len(numbers) * self.overhead
        self._chunks.free(numbers)

    def evict(self, slots: Array) -> None:
        self.release(self.cells[slots])

    def merge_copies(self, cells: Array, firsts: Array, earlier: Array) -> None:
        """A chunk is a copy if it equals the earlier cell's, and the two rows are consecutive."""
        table, before = self._chunks, self.cells[earlier]
        follows = (before != 0) & (cells[firsts] & _ROW_MASK == (before & _ROW_MASK) + 1)
        copies, kept = cells[firsts[follows]] >> ROW_BITS, before[follows] >> ROW_BITS
        equal = table["blob"][copies] == table["blob"][kept]
        copies, once = np.unique(copies[equal], return_index=True)
        moving = np.isin(cells >> ROW_BITS, copies)
        targets = kept[equal][once][copies.searchsorted(cells[moving] >> ROW_BITS)]
        np.add.at(table["owned"], targets, 1)
        self.release(cells[moving])
        cells[moving] = targets << ROW_BITS | cells[moving] & _ROW_MASK

    def bytes_by_run(self, cells: Array, firsts: Array, repeated: Array) -> Array:
        rows = self._chunks["owned"][cells >> ROW_BITS]
        shares = (self._chunks["size"][cells >> ROW_BITS] + self.overhead) / np.maximum(rows, 1)
        # A repeated row frees its bytes only if it has its chunk to itself.
        freed = shares[firsts] * (repeated & (rows[firsts] == 1))
        sizes: Array = np.add.reduceat(shares, firsts) - freed
        return sizes

    def encode(self, cells: Array) -> Buffers:
        [row_numbers], chunks = self.hand_out([cells])
        sizes = np.fromiter(map(len, chunks.blobs), "<i8")
        return [row_numbers, chunks.rows.astype(np.uint8), sizes, b"".join(chunks.blobs)]

    def decode(self, buffers: Iterator[memoryview], count: int) -> tuple[Array, Chunks | None]:
        row_numbers = np.frombuffer(next(buffers), "<i8").reshape(count)
        rows = np.frombuffer(next(buffers), np.uint8).astype(np.int64)
        ends, data = np.cumsum(np.frombuffer(next(buffers), "<i8")).tolist(), next(buffers)
        blobs = [bytes(data[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
        return row_numbers, Chunks(blobs, rows)


class BlobColumn(ChunkColumn):
    """Each chunk is one value, which is kept once however many cells have it."""

    overhead = 190  # with its digest, and its place in `_by_digest`

    def __init__(self, codec: Codec, ring: Ring) -> None:
        super().__init__(codec, ring)
        self._chunks = Pool(**_CHUNK, digest=np.uint64, listed=bool)
        self._by_digest: dict[int, int] = {}

    def take_in(self, cells: Array, chunks: Chunks | None) -> Array:
        assert chunks is not None
        table, blobs = self._chunks, as_objects(chunks.blobs)
        digests, fresh = list(map(xxh3_64_intdigest, chunks.blobs)), table.allocate(len(blobs))
        table["blob"][fresh], table["digest"][fresh] = blobs, digests
        sizes = sizes_of(chunks.blobs)
        table["size"][fresh], table["rows"][fresh] = sizes, 1
        found = np.fromiter(map(self._by_digest.setdefault, digests, fresh.tolist()), np.int64)
        held = found != fresh
        table["listed"][fresh] = ~held  # in `_by_digest`, which has one value for each digest
        if held.any():
            held[held] = table["blob"][found[held]] == blobs[held]  # or only the digests are equal
            table.free(fresh[held])
            fresh, sizes = np.where(held, found, fresh), sizes[~held]
        self.chunk_bytes += int(sizes.sum()) + len(sizes) * self.overhead
        stored: Array = np.append(0, fresh)[cells] << ROW_BITS
        self.share(stored)
        return stored

    def _free(self, numbers: Array) -> None:
        listed = numbers[self._chunks["listed"][numbers]]
        list(map(self._by_digest.pop, self._chunks["digest"][listed].tolist()))
        super()._free(numbers)

    def merge_copies(self, cells: Array, firsts: Array, earlier: Array) -> None:
        """`take_in` has done that."""

    def bytes_by_run(self, cells: Array, firsts: Array, repeated: Array) -> Array:
        shares = self.shares(cells)
        sizes: Array = np.add.reduceat(shares, firsts) - shares[firsts] * repeated
        return sizes

    def value_sizes(self, cells: Array) -> Array:
        """Wherever the values are held."""
        return self.sizes(cells)

    def filed_shares(self, cells: Array) -> Array:
        """Each cell's part of the bytes that its value takes outside memory."""
        return np.zeros(len(cells))

    def sizes(self, cells: Array) -> Array:
        """Of the values, as far as they are in memory."""
        sizes: Array = self._chunks["size"][cells >> ROW_BITS]
        return sizes

    def first_sizes(self, cells: Array) -> Array:
        """The same, but 0 where a value has appeared before."""
        sizes, firsts = np.zeros(len(cells), np.int64), np.unique(cells, return_index=True)[1]
        sizes[firsts] = self.sizes(cells[firsts])
        return sizes

    def shares(self, cells: Array) -> Array:
        """Each cell's part of the memory that its value takes."""
        owners = np.maximum(self._chunks["owned"][cells >> ROW_BITS], 1)
        shares: Array = (self.sizes(cells) + self.overhead * (cells != 0)) / owners
        return shares


class UnpackedColumn(Column):
    """A large field that can be written back. It comes in chunks, and is held as plain rows.

    Its files have chunks too, so a field can become mutable from one start to the next.
    """

    def __init__(self, codec: Codec, ring: Ring) -> None:
        self._field = codec.field
        self.cells = ring.column(np.uint8, codec.field.row_bytes)

    def take_in(self, cells: Array, chunks: Chunks | None) -> Array:
        return cells if chunks is None else self._field.unpack(chunks, [cells])[0]

    def encode(self, cells: Array) -> Buffers:
        count, width = cells.shape
        return [np.arange(1, count + 1), np.ones(count, np.uint8), np.full(count, width), cells]

    decode = ChunkColumn.decode


_COLUMNS: dict[type[Codec], tuple[type[Column], ...]] = {  # and then the one for a mutable field
    Plain: (Column, Column),
    Compressed: (ChunkColumn, UnpackedColumn),
    Blobs: (BlobColumn,),
}


def column_for(codec: Codec, mutable: bool, ring: Ring) -> Column:
    return _COLUMNS[type(codec)][mutable](codec, ring)
