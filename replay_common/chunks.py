"""Compression of large fields: a few consecutive rows to an LZ4 block."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cramjam
import numpy as np

from replay_common.arrays import Array, Rows, sizes_of
from replay_common.errors import InvalidInputError
from replay_common.limits import MIB

MIN_ROW_BYTES = 2048  # below this, a Python object for each chunk costs more than it saves
MAX_CHUNK_ROWS = 16
MAX_CHUNK_BYTES = MIB  # of a chunk with several rows

# Longer chunks shrink better, but a draw must unpack all of each one that it touches. So a chunk
# is about six Atari frames, and has at most so many rows, though shards take longer ones.
_CHUNK_BYTES, _CHUNK_ROWS = 43_000, 8
# A draw sends whole chunks, so one that hardly shrinks costs more on the wire than its raw row.
_WORTH_IT = 2 / 3

_compress = cramjam.lz4.compress_block
_decompress_into = cramjam.lz4.decompress_block_into


@dataclass
class Chunks:
    blobs: list[bytes]  # raw if as long as its rows
    rows: Array  # how many each blob holds

    @property
    def sizes(self) -> Array:
        return sizes_of(self.blobs)


def rows_per_chunk(row_bytes: int) -> int:
    return min(max(_CHUNK_BYTES // row_bytes, 1), _CHUNK_ROWS)


def pack(rows: Rows, run_lengths: Sequence[int]) -> Chunks:
    """Compresses each run of similar rows by itself. What doesn't shrink stays raw, row by row."""
    most = rows_per_chunk(rows.shape[1])
    blobs: list[bytes] = []
    counts: list[int] = []
    failures = start = 0
    for length in run_lengths:
        first, pieces = start, -(-length // most)
        for piece in range(1, pieces + 1):
            stop = first + length * piece // pieces
            block = rows[start:stop]
            if (blob := _shrunk(block.reshape(-1).data, failures)) is not None:
                blobs.append(blob)
                counts.append(len(block))
                failures = 0
            else:
                blobs += [row.tobytes() for row in block]
                counts += [1] * len(block)
                failures += 1
            start = stop
    return Chunks(blobs, np.array(counts, np.int64))


def pack_each(pieces: Iterable[bytes]) -> list[bytes]:
    """A blob for each piece, which is the piece itself unless it shrinks."""
    blobs, failures = [], 0
    for piece in pieces:
        blob = _shrunk(piece, failures)
        blobs.append(blob or piece)
        failures = 0 if blob else failures + 1
    return blobs


def _shrunk(data: bytes | memoryview, failures: int) -> bytes | None:
    """After `failures` in a row, ever fewer are tried, down to one in eight."""
    if failures not in (1, 2, 4) and failures % 8:
        return None
    blob = _compress(data, store_size=False)
    return bytes(blob) if len(blob) <= _WORTH_IT * len(data) else None


def check(chunks: Chunks, row_bytes: int, where: str) -> None:
    """Unpacks every chunk once, so that none can fail in a learner."""
    most = max(min(MAX_CHUNK_ROWS, MAX_CHUNK_BYTES // row_bytes), 1)
    if chunks.rows.min() < 1 or chunks.rows.max() > most:
        raise InvalidInputError(f"{where}: a chunk must hold from 1 to {most} rows")
    check_each(chunks.blobs, chunks.rows * row_bytes, where)


def check_each(blobs: Sequence[bytes], sizes: Array, where: str) -> None:
    """`sizes` are what the blobs must unpack to."""
    scratch = np.empty(int(sizes.max()), np.uint8).data
    for blob, size in zip(blobs, sizes.tolist(), strict=True):
        try:
            sound = len(blob) == size or (
                0 < len(blob) < size and _decompress_into(blob, scratch[:size], size) == size
            )
        except cramjam.DecompressionError:
            sound = False
        if not sound:
            raise InvalidInputError(f"{where}: a chunk does not unpack to its {size:,} bytes")
