"""From chunks to the rows that a batch wants of them, with as little copying as can be."""

import itertools
from collections.abc import Iterable, Sequence

import cramjam
import numpy as np

from replay_common import lz4_blocks
from replay_common.arrays import Array, Rows, ranges
from replay_common.chunks import Chunks
from replay_common.recycling import recycled

_SCRATCH_BYTES = 512 * 1024  # unpacked rows are copied on while they are still in the cache

Job = tuple[bytes, int, int]  # a blob, and the offset and size of its rows once unpacked


def unpack(chunks: Chunks, row_bytes: int, wanted: Sequence[Array]) -> list[Rows]:
    """The rows that each array of `wanted` numbers, from 1; 0 is a row of zeros.

    The arrays share their first axis. Chunks whose rows are all wanted in order, as in sequences,
    are unpacked straight into the result. Others go through a scratch buffer.
    """
    source = _Unpacker(chunks, row_bytes)
    wholes = [source.whole_chunks(each.reshape(-1)) for each in wanted]
    covered = sum(int(source.rows[numbers].sum()) for _, numbers in wholes)
    if 2 * covered <= sum(each.size for each in wanted):
        return source.through_scratch(wanted)  # as for frame stacks
    return [source.in_place(each, *whole) for each, whole in zip(wanted, wholes, strict=True)]


def unpack_each(blobs: Sequence[bytes], rows: Array, row_bytes: int) -> Rows:
    """All the rows, end to end, of blobs that hold so many each."""
    sizes, result = rows * row_bytes, recycled((int(rows.sum()), row_bytes))
    jobs = zip(blobs, (np.cumsum(sizes) - sizes).tolist(), sizes.tolist(), strict=True)
    _run(jobs, result.reshape(-1).data)
    return result


class _Unpacker:
    def __init__(self, chunks: Chunks, row_bytes: int) -> None:
        # Chunk 0 stands for the row of zeros.
        self._blobs, self._row_bytes = [bytes(row_bytes), *chunks.blobs], row_bytes
        self.rows = np.concatenate([[1], chunks.rows])
        self._firsts = np.cumsum(self.rows) - self.rows
        self._chunk_of = np.repeat(np.arange(len(self.rows)), self.rows)
        is_none_raw = bool((chunks.sizes < chunks.rows * row_bytes).all())
        self._many_at_once = is_none_raw and lz4_blocks.suits(row_bytes)
        if self._many_at_once:
            self._blobs[0] = lz4_blocks.zeros(row_bytes)

    def whole_chunks(self, numbers: Array) -> tuple[Array, Array]:
        """Where in `numbers` all of a chunk's rows stand in order, and which chunks those are."""
        places = np.flatnonzero(self._firsts[self._chunk_of[numbers]] == numbers)
        found = self._chunk_of[numbers[places]]
        breaks = np.append(np.flatnonzero(np.diff(numbers) != 1), len(numbers) - 1)
        whole = breaks[breaks.searchsorted(places)] >= places + self.rows[found] - 1
        return places[whole], found[whole]

    def in_place(self, wanted: Array, places: Array, whole: Array) -> Rows:
        result = recycled((*wanted.shape, self._row_bytes))
        rest = np.ones(wanted.size, bool)
        rest[ranges(places, self.rows[whole])] = False
        if self._many_at_once:
            chunks = np.where(rest, 0, -1)  # zeros hold the place of the other rows
            chunks[places] = whole
            lz4_blocks.unpack_end_to_end(self._of(chunks[chunks >= 0]), result.reshape(-1).data)
        else:
            _run(self._jobs(whole, places), result.reshape(-1).data)
        if rest.any():
            [result.reshape(wanted.size, -1)[rest]] = self.through_scratch([wanted.ravel()[rest]])
        return result

    def through_scratch(self, wanted: Sequence[Array]) -> list[Rows]:
        """Goes along the first axis, a group of entries at a time.

        So a chunk that the arrays have in common, as `obs` and `next_obs` do, is unpacked once.
        """
        entries, row_bytes = len(wanted[0]), self._row_bytes
        rows = self.rows + self._many_at_once  # that each chunk takes in the scratch, with any gap
        numbers = np.concatenate([each.reshape(entries, -1) for each in wanted], axis=1)
        edges = np.cumsum([0] + [each.size // entries for each in wanted]).tolist()
        chunk_of = self._chunk_of[numbers]  # [entries, rows wanted]

        touched = int(rows[np.bincount(chunk_of.reshape(-1), minlength=len(rows)) > 0].sum())
        stride = max(_SCRATCH_BYTES * entries // (touched * row_bytes), 1)
        group_of = np.arange(entries)[:, None] // stride
        pairs, pair_of = np.unique(group_of * len(rows) + chunk_of, return_inverse=True)
        groups, needed = np.divmod(pairs, len(rows))  # the chunks that each group needs
        bounds = np.searchsorted(groups, np.arange(groups[-1] + 2))
        places = np.cumsum(rows[needed]) - rows[needed]
        places -= places[bounds[groups]]  # of each needed chunk in the scratch, in rows
        sources = places[pair_of.reshape(numbers.shape)] + numbers - self._firsts[chunk_of]

        results = [recycled((*each.shape, row_bytes)) for each in wanted]
        copies = [
            (np.ascontiguousarray(sources[:, left:right]), result.reshape(entries, -1, row_bytes))
            for result, (left, right) in zip(results, itertools.pairwise(edges), strict=True)
        ]
        scratch = np.empty((int((places + rows[needed]).max()), row_bytes), np.uint8)
        room, blobs = scratch.reshape(-1).data, self._of(needed)
        ends = ((places + self.rows[needed]) * row_bytes).tolist()
        for group, (first, last) in enumerate(itertools.pairwise(bounds.tolist())):
            some, used = blobs[first:last], room[: ends[last - 1]]
            if not (self._many_at_once and lz4_blocks.unpack_apart(some, used, row_bytes)):
                _run(self._jobs(needed[first:last], places[first:last]), room)
            along = slice(group * stride, (group + 1) * stride)
            for picks, target in copies:
                scratch.take(picks[along], axis=0, out=target[along], mode="clip")
        return results

    def _of(self, chunks: Array) -> list[bytes]:
        return list(map(self._blobs.__getitem__, chunks.tolist()))

    def _jobs(self, chunks: Array, places: Array) -> list[Job]:
        offsets, sizes = places * self._row_bytes, self.rows[chunks] * self._row_bytes
        return list(zip(self._of(chunks), offsets.tolist(), sizes.tolist(), strict=True))


def _run(jobs: Iterable[Job], room: memoryview) -> None:
    decompress_into = cramjam.lz4.decompress_block_into
    for blob, offset, size in jobs:
        if len(blob) == size:
            room[offset : offset + size] = blob
        else:
            decompress_into(blob, room[offset : offset + size], size)
