"""The chunks of large fields. A column holds only a reference for each row."""

import numpy as np

from replay_client.data.arrays import Array
from replay_client.data.chunks import Chunks
from replay_server.core.entries import Entries

_ROW_BITS = 4
_OVERHEAD = 72  # for each chunk: a bytes object, its allocation and its entry here


class ChunkPool:
    """A reference is an int64, chunk << 4 | row, with 0 for a row of zeros.

    Each row has one owner, which releases it once. A chunk goes with its last row.
    """

    def __init__(self) -> None:
        self._chunks = Entries(blob=object, size=np.int32, rows=np.uint8, owned=np.int8)
        self.bytes = 0

    def add(self, chunks: Chunks) -> Array:
        """Returns a reference to each row."""
        table, count = self._chunks, len(chunks.blobs)
        numbers = table.allocate(count)
        sizes = np.fromiter(map(len, chunks.blobs), np.int64, count)
        table["blob"][numbers] = np.fromiter(chunks.blobs, object, count)
        table["size"][numbers] = sizes
        table["rows"][numbers] = table["owned"][numbers] = chunks.rows
        self.bytes += int(sizes.sum()) + count * _OVERHEAD
        firsts = np.cumsum(chunks.rows) - chunks.rows
        references: Array = np.repeat((numbers << _ROW_BITS) - firsts, chunks.rows)
        return references + np.arange(len(references))

    def release(self, references: Array) -> None:
        table = self._chunks
        numbers, counts = np.unique(references[references != 0] >> _ROW_BITS, return_counts=True)
        table["owned"][numbers] -= counts.astype(np.int8)
        unowned = numbers[table["owned"][numbers] == 0]
        self.bytes -= int(table["size"][unowned].sum()) + len(unowned) * _OVERHEAD
        table.free(unowned)

    def rejoin(self, references: Array, firsts: Array, earlier: Array) -> None:
        """Merges each chunk at `references[firsts]` that is a copy of the one at `earlier`.

        It is one if the two references are to consecutive rows of equal chunks. `references` are
        changed in place, and must be the only owners of their chunks.
        """
        table, rows = self._chunks, (1 << _ROW_BITS) - 1
        follows = (earlier != 0) & (references[firsts] & rows == (earlier & rows) + 1)
        copies, kept = references[firsts[follows]] >> _ROW_BITS, earlier[follows] >> _ROW_BITS
        equal = table["blob"][copies] == table["blob"][kept]
        copies, once = np.unique(copies[equal], return_index=True)
        moving = np.isin(references >> _ROW_BITS, copies)
        targets = kept[equal][once][copies.searchsorted(references[moving] >> _ROW_BITS)]
        np.add.at(table["owned"], targets, 1)
        self.release(references[moving])
        references[moving] = targets << _ROW_BITS | references[moving] & rows

    def bytes_of(self, references: Array) -> Array:
        """Each row's share of its chunk."""
        numbers = references >> _ROW_BITS
        sizes, rows = self._chunks["size"][numbers], self._chunks["rows"][numbers]
        shares: Array = (sizes + _OVERHEAD) / np.maximum(rows, 1)
        return shares

    def alone(self, references: Array) -> Array:
        """Whether each row has its chunk to itself."""
        alone: Array = self._chunks["rows"][references >> _ROW_BITS] == 1
        return alone

    def collect(self, references: list[Array]) -> tuple[Chunks, list[Array]]:
        """The chunks that these need, each once, and the references as row numbers into them."""
        flat = np.concatenate([[0], *(each.reshape(-1) for each in references)])
        numbers, chunk_of = np.unique(flat >> _ROW_BITS, return_inverse=True)
        rows = self._chunks["rows"][numbers].astype(np.int64)
        rows[0] = 1  # chunk 0 is the row of zeros
        row_numbers = (np.cumsum(rows) - rows)[chunk_of] + (flat & (1 << _ROW_BITS) - 1)
        parts = np.split(
            row_numbers[1:], np.cumsum([each.size for each in references[:-1]], dtype=int)
        )
        return (
            Chunks(self._chunks["blob"][numbers[1:]].tolist(), rows[1:]),
            [part.reshape(each.shape) for part, each in zip(parts, references, strict=True)],
        )
