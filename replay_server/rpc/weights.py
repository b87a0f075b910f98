"""The newest weights that this shard was given."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

from replay_common import limits
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.weights import PIECE_BYTES, read_header
from replay_server.shard.budget import Budget
from replay_server.storage.weights import WeightsFile

log = logging.getLogger("replay_server")

_MAX_PIECE_BYTES = 16 * limits.MIB
_MAX_PIECES = 8 * limits.MAX_WEIGHTS_BYTES // PIECE_BYTES
_CENTURY = 100 * 365 * 86_400 * 10**6  # microseconds


class Weights:
    def __init__(self, file: WeightsFile | None, budget: Budget) -> None:
        self._file, self._budget = file, budget
        self._arriving = 0  # bytes, over all publishers
        # Replaced and never changed, so that a fetch in progress keeps its version.
        self.pieces: list[pb.WeightsPiece] = file.load() if file else []
        self._risen = asyncio.Event()
        self._saving = asyncio.Lock()

    @property
    def version(self) -> int:
        return self.pieces[0].header.version if self.pieces else 0

    async def wait_for(self, newer_than: int) -> None:
        while self.version <= newer_than:
            await self._risen.wait()

    async def receive(self, incoming: AsyncIterator[pb.WeightsPiece]) -> str:
        """Returns a warning, or nothing."""
        first = await anext(incoming, pb.WeightsPiece())
        version, _, size = read_header(first.header)
        if version > time.time_ns() // 1000 + _CENTURY:  # or no later one could rise above it
            raise InvalidInputError(f"the weights' version {version:,} is too far past the clock")
        if size > (most := self._budget.weights_room // 2):  # the old stay until the new are whole
            raise InvalidInputError(
                f"bytes of weights: {size:,} is past the limit of {most:,}, half of the memory "
                f"that this shard's tables leave spare. Give every table a lower max_bytes, or "
                f"run fewer shards on each host"
            )
        pieces, received = [], 0
        try:
            async for piece, length in _checked_pieces(first, incoming, size):
                pieces.append(piece)
                received += length
                self._arriving += length
                if self._arriving > most:
                    raise ReplayError(
                        "others are publishing too, and the shard has no room for all"
                    )
        except BaseException:
            self._arriving -= received
            raise
        # Shielded, so that a publisher that leaves can't start a second write of the file.
        return await asyncio.shield(self._keep(version, pieces, size))

    async def _keep(self, version: int, pieces: list[pb.WeightsPiece], size: int) -> str:
        warning = ""
        async with self._saving:
            self._arriving -= size
            if version <= self.version:
                return warning
            try:
                if self._file is not None:
                    await asyncio.to_thread(self._file.save, pieces)
            except OSError as error:  # training goes on, as draws do
                warning = (
                    f"the weights are kept in memory only, and won't survive a restart: {error}"
                )
                log.warning("%s", warning)
            self.pieces = pieces
            self._risen.set()
            self._risen = asyncio.Event()
        return warning


async def _checked_pieces(
    first: pb.WeightsPiece, later: AsyncIterator[pb.WeightsPiece], size: int
) -> AsyncIterator[tuple[pb.WeightsPiece, int]]:
    """Each with its length."""
    piece: pb.WeightsPiece | None = first
    count = received = 0
    while piece is not None:
        if count and piece.HasField("header"):
            raise InvalidInputError("only the first piece of weights may have a header")
        length = len(piece.data)
        count, received = count + 1, received + length
        limits.within("bytes in one piece of weights", length, _MAX_PIECE_BYTES)
        limits.within("pieces of weights", count, _MAX_PIECES)
        if received > size:
            break
        yield piece, length
        piece = await anext(later, None)
    if received != size:
        raise InvalidInputError(f"the weights' nest takes {size:,} bytes; got {received:,}")
