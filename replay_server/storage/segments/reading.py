"""Reads a table's chunks on threads of its own, so that a slow disk holds up no other table."""

import asyncio
import collections
import itertools
from collections.abc import Callable, Collection

import numpy as np

from replay_common.arrays import Array, spans
from replay_common.errors import ReplayError
from replay_common.limits import MIB
from replay_server.core.store.segments import segments_of
from replay_server.storage.segments.files import Views
from replay_server.storage.threads import Threads

_THREADS = 8  # a disk is fastest when it has several reads to work on
_LEAST_JOB_BYTES = MIB // 4  # for less, waking a thread takes longer than the read
_READ_COST = 4096  # a chunk counts as at least one page


class Readers:
    def __init__(self, name: str) -> None:
        self._name, self._threads = name, Threads(_THREADS, "segments")
        self._in_use: collections.Counter[int] = collections.Counter()  # reads of each segment
        self._finished = asyncio.Event()
        self._closed = False

    async def read(self, read: Callable[[Array], Views], references: Array) -> Views:
        """Call this while the chunks are held. Their segments then stay until it returns."""
        numbers = collections.Counter(np.unique(segments_of(references)).tolist())
        self._in_use += numbers
        try:
            self._check_open()
            loop, order = asyncio.get_running_loop(), np.argsort(references["place"])
            in_order = references[order]
            costs = np.maximum(in_order["size"].astype(np.int64), _READ_COST)
            each = max(int(costs.sum()) // _THREADS + 1, _LEAST_JOB_BYTES)
            jobs = [in_order[span] for span in spans(costs, len(costs), each)]
            parts = await asyncio.gather(
                *(loop.run_in_executor(self._threads, read, job) for job in jobs)
            )
        except ReplayError:
            self._check_open()  # its files may have gone with it, which is no damage
            raise
        finally:
            self._in_use -= numbers
            self._finished.set()
        blobs = list(itertools.chain.from_iterable(parts))
        return list(map(blobs.__getitem__, np.argsort(order).tolist()))

    async def done_with(self, segments: Collection[int]) -> None:
        while not self._in_use.keys().isdisjoint(segments):
            self._finished.clear()
            await self._finished.wait()

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False)

    def _check_open(self) -> None:
        if self._closed:
            raise ReplayError(f"table {self._name!r} was dropped or stopped while it was read")
