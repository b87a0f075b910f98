"""The newest weights that this shard was given.

Memory holds those and at most one more version. So publishers take turns, and a replaced version
that is still being fetched moves to a temporary file before the next one comes in.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from replay_common import limits
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.weights import PIECE_BYTES, read_header
from replay_server.core.store.memory import trim_heap
from replay_server.shard.budget import Budget
from replay_server.storage.held_weights import HeldWeights
from replay_server.storage.weights import WeightsFile

log = logging.getLogger("replay_server")

_MAX_PIECE_BYTES = 16 * limits.MIB
_MAX_PIECES = 8 * limits.MAX_WEIGHTS_BYTES // PIECE_BYTES
_CENTURY = 100 * 365 * 86_400 * 10**6  # microseconds
_SMALL_BYTES = 16 * limits.MIB  # worth neither a temporary file nor a trim of the heap
_LONGEST_SILENCE = 10.0  # seconds, of the publisher whose turn it is, while another waits


class Weights:
    def __init__(self, file: WeightsFile | None, budget: Budget) -> None:
        self._file, self._budget = file, budget
        self._newest = file.load() if file else None
        self._replaced: list[HeldWeights] = []  # which fetches may still hold
        self._risen = asyncio.Event()
        self._turn, self._writing = asyncio.Lock(), asyncio.Lock()
        self._publishers = 0  # that have the turn, or wait for it
        if self._newest is not None:
            _trim_after(self._newest)

    @property
    def version(self) -> int:
        return self._newest.header.version if self._newest else 0

    async def wait_for(self, newer_than: int) -> None:
        while self.version <= newer_than:
            await self._risen.wait()

    async def send(self, write: Callable[[bytes], Awaitable[None]], tied: bool) -> None:
        """The version that is newest now, whatever is published meanwhile."""
        if (held := self._newest) is not None:
            try:
                with held.holding():
                    for piece in held.pieces(tied):
                        await write(piece)
            finally:
                _trim_after(held)

    async def receive(self, incoming: AsyncIterator[pb.WeightsPiece]) -> str:
        """Returns a warning, or nothing."""
        first = await anext(incoming, pb.WeightsPiece())
        header = read_header(first.header)
        version, size = header.version, header.size
        if version > time.time_ns() // 1000 + _CENTURY:  # or no later one could rise above it
            raise InvalidInputError(f"the weights' version {version:,} is too far past the clock")
        if size > (most := self._budget.weights_room // 2):  # the old stay until the new are whole
            raise InvalidInputError(
                f"bytes of weights: {size:,} is past the limit of {most:,}, half of the memory "
                f"that this shard's tables leave spare. Give every table a lower max_bytes, or "
                f"run fewer shards on each host"
            )
        parts = _checked_data(first, incoming, size)
        data = await anext(parts, b"")  # a header alone holds up no other publisher
        self._publishers += 1
        try:
            async with self._turn:
                # Work on files is shielded, so that a publisher that leaves can't cut it short.
                await asyncio.shield(self._spill_replaced())
                held = HeldWeights(header)
                try:
                    while data:
                        held.append(data)
                        data = await self._next_data(parts)
                except BaseException:
                    held.release()
                    raise
                return await asyncio.shield(self._keep(held))
        finally:
            self._publishers -= 1

    async def _next_data(self, parts: AsyncIterator[bytes]) -> bytes:
        reading = asyncio.ensure_future(anext(parts, b""))
        try:
            while not (await asyncio.wait([reading], timeout=_LONGEST_SILENCE))[0]:
                if self._publishers > 1:
                    raise ReplayError(
                        f"none of these weights came for {_LONGEST_SILENCE:g} s, while another "
                        f"publisher waited for its turn: publish them again"
                    )
            return reading.result()
        finally:
            reading.cancel()

    async def _spill_replaced(self) -> None:
        async with self._writing:
            self._replaced = [held for held in self._replaced if held.in_memory]
            if sum(held.header.size for held in self._replaced) <= _SMALL_BYTES:
                return
            folder = self._file.folder if self._file else None
            try:
                for held in filter(lambda held: held.in_memory, self._replaced):
                    with held.holding():
                        held.move_to(await asyncio.to_thread(held.write_spill, folder))
            except OSError as error:
                log.warning("older weights stay in memory until their fetches end: %s", error)

    async def _keep(self, held: HeldWeights) -> str:
        warning = ""
        async with self._writing:
            if held.header.version <= self.version:
                held.release()
                return warning
            try:
                if self._file is not None:
                    await asyncio.to_thread(self._file.save, held)
            except OSError as error:  # training goes on, as draws do
                warning = (
                    f"the weights are kept in memory only, and won't survive a restart: {error}"
                )
                log.warning("%s", warning)
            if self._newest is not None:
                self._newest.release()
                self._replaced.append(self._newest)
            self._newest = held
            self._risen.set()
            self._risen = asyncio.Event()
        _trim_after(held)
        return warning


def _trim_after(held: HeldWeights) -> None:
    """malloc would keep the memory that its pieces passed through."""
    if held.header.size > _SMALL_BYTES:
        trim_heap()


async def _checked_data(
    first: pb.WeightsPiece, later: AsyncIterator[pb.WeightsPiece], size: int
) -> AsyncIterator[bytes]:
    """That of each piece which has any."""
    piece: pb.WeightsPiece | None = first
    count = received = 0
    while piece is not None:
        if count and piece.HasField("header"):
            raise InvalidInputError("only the first piece of weights may have a header")
        data = piece.data
        count, received = count + 1, received + len(data)
        limits.within("bytes in one piece of weights", len(data), _MAX_PIECE_BYTES)
        limits.within("pieces of weights", count, _MAX_PIECES)
        if received > size:
            break
        if data:
            yield data
        piece = await anext(later, None)
    if received != size:
        raise InvalidInputError(f"the weights' nest takes {size:,} bytes; got {received:,}")
