"""Where a stream's responses go. Each transport has its own way with large outputs."""

import abc
from collections.abc import Sequence

from replay_common.limits import MIB
from replay_common.wire.attachments import ATTACHMENTS_KEY, write_pieces
from replay_common.wire.draws import Attaching
from replay_common.wire.framing import Frame
from replay_server.core.store.store import Lend
from replay_server.rpc.routing import Context


class Outlet(abc.ABC):
    attaching = Attaching()
    lend: Lend | None = None  # What it gives is good until the next `send`.

    @abc.abstractmethod
    async def send(self, response: Frame, attachments: Sequence[Frame]) -> None: ...


class GrpcOutlet(Outlet):
    def __init__(self, context: Context) -> None:
        self._context = context
        if ATTACHMENTS_KEY in dict(context.invocation_metadata() or ()):
            self.attaching = Attaching(least_bytes=MIB, most_growth=1.25)

    async def send(self, response: Frame, attachments: Sequence[Frame]) -> None:
        for attachment in attachments:
            for piece in write_pieces(attachment):
                await self._context.write(piece)
        await self._context.write(b"".join(response.buffers))


def outlet_of(context: Context) -> Outlet:
    return context if isinstance(context, Outlet) else GrpcOutlet(context)
