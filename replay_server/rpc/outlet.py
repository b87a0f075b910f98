"""Where a stream's responses go. Each transport has its own way with large outputs."""

import abc
from collections.abc import Sequence

from replay_common.drawn import Drawn
from replay_common.limits import MIB
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.attachments import ATTACHMENTS_KEY, write_pieces
from replay_common.wire.drawn import Attaching, write_compact, write_plain
from replay_common.wire.framing import Frame
from replay_server.core.store.store import Lend
from replay_server.rpc.routing import Context


class Outlet(abc.ABC):
    attaching: Attaching | None = None  # for a client that knows only the plain form
    lend: Lend | None = None  # What it gives is good until the next `send`.

    def framed(self, drawn: Drawn) -> tuple[Frame, list[Frame]]:
        """As a part of a response, and that response's attachments."""
        if self.attaching is None:
            return write_plain(pb.SampleResponse.DRAWN_FIELD_NUMBER, drawn), []
        return write_compact(pb.SampleResponse.DRAWN_FIELD_NUMBER, drawn, self.attaching)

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
