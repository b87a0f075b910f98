"""Compression of large fields: a few consecutive rows to an LZ4 block."""

from collections.abc import Sequence
from dataclasses import dataclass

import cramjam
import numpy as np

from replay_client.data.arrays import Array, Rows
from replay_client.data.memory import recycled
from replay_client.errors import InvalidInputError
from replay_client.limits import MIB

MIN_ROW_BYTES = 2048  # below this, a Python object for each chunk costs more than it saves
MAX_CHUNK_ROWS = 16
MAX_CHUNK_BYTES = MIB  # of a chunk with several rows

# Longer chunks shrink better, but a draw must unpack all of each one that it touches.
_CHUNK_BYTES = 36_000
# A draw sends whole chunks, so one that hardly shrinks costs more on the wire than its raw row.
_WORTH_IT = 2 / 3
_SCRATCH_BYTES = 384 * 1024  # unpacked rows are copied on while they are still in the cache

_compress = cramjam.lz4.compress_block
_decompress_into = cramjam.lz4.decompress_block_into


@dataclass
class Chunks:
    blobs: list[bytes]  # raw if as long as its rows
    rows: Array  # how many each blob holds


def rows_per_chunk(row_bytes: int) -> int:
    return min(max(_CHUNK_BYTES // row_bytes, 1), 8)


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
            # After failures in a row, ever fewer chunks are tried, down to one in eight.
            hopeful = failures in (0, 1, 2, 4) or failures % 8 == 0
            blob = _compress(block.reshape(-1).data, store_size=False) if hopeful else None
            if blob is not None and len(blob) <= _WORTH_IT * block.size:
                blobs.append(bytes(blob))
                counts.append(len(block))
                failures = 0
            else:
                blobs += [row.tobytes() for row in block]
                counts += [1] * len(block)
                failures += 1
            start = stop
    return Chunks(blobs, np.array(counts, np.int64))


def check(chunks: Chunks, row_bytes: int, where: str) -> None:
    """Unpacks every chunk once, so that none can fail in a learner."""
    most = max(min(MAX_CHUNK_ROWS, MAX_CHUNK_BYTES // row_bytes), 1)
    if chunks.rows.min() < 1 or chunks.rows.max() > most:
        raise InvalidInputError(f"{where}: a chunk must hold from 1 to {most} rows")
    scratch = np.empty(int(chunks.rows.max()) * row_bytes, np.uint8).data
    for blob, size in zip(chunks.blobs, (chunks.rows * row_bytes).tolist(), strict=True):
        try:
            sound = len(blob) == size or (
                0 < len(blob) < size and _decompress_into(blob, scratch[:size], size) == size
            )
        except cramjam.DecompressionError:
            sound = False
        if not sound:
            raise InvalidInputError(f"{where}: a chunk does not unpack to its {size:,} bytes")


def unpack(chunks: Chunks, row_bytes: int, wanted: Sequence[Array]) -> list[Rows]:
    """The rows that each array of `wanted` numbers, from 1; 0 is a row of zeros.

    The arrays share their first axis. Work goes along it, a few entries at a time, so that a chunk
    that they have in common, as `obs` and `next_obs` do, is unpacked once.
    """
    entries = len(wanted[0])
    numbers = np.concatenate([each.reshape(entries, -1) for each in wanted], axis=1)
    edges = np.cumsum([0] + [each.size // entries for each in wanted]).tolist()
    results = [recycled((*each.shape, row_bytes)) for each in wanted]

    # Chunk 0 stands for the row of zeros.
    blobs, rows = [bytes(row_bytes), *chunks.blobs], np.concatenate([[1], chunks.rows])
    chunk_of = np.repeat(np.arange(len(rows)), rows)[numbers]  # [entries, rows wanted]
    row_in_chunk = numbers - (np.cumsum(rows) - rows)[chunk_of]

    stride = max(_SCRATCH_BYTES * entries // (int(rows.sum()) * row_bytes), 1)
    group_of = np.arange(entries)[:, None] // stride
    pairs, pair_of = np.unique(group_of * len(rows) + chunk_of, return_inverse=True)
    groups, needed = np.divmod(pairs, len(rows))  # the chunks that each group needs
    bounds = np.searchsorted(groups, np.arange(groups[-1] + 2))
    places = np.cumsum(rows[needed]) - rows[needed]
    places -= places[bounds[groups]]  # of each needed chunk in the scratch, in rows
    sources = places[pair_of.reshape(numbers.shape)] + row_in_chunk

    scratch = np.empty((int((places + rows[needed]).max()), row_bytes), np.uint8)
    room = scratch.reshape(-1).data
    jobs = list(
        zip(
            [blobs[number] for number in needed.tolist()],
            (places * row_bytes).tolist(),
            (rows[needed] * row_bytes).tolist(),
            strict=True,
        )
    )
    for group, (first, last) in enumerate(
        zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)
    ):
        for blob, place, size in jobs[first:last]:
            if len(blob) == size:
                room[place : place + size] = blob
            else:
                _decompress_into(blob, room[place : place + size], size)
        along = slice(group * stride, (group + 1) * stride)
        for result, left, right in zip(results, edges, edges[1:], strict=False):
            target = result[along].reshape(-1, right - left, row_bytes)
            scratch.take(sources[along, left:right], axis=0, out=target, mode="clip")
    return results
