"""A stream of requests for one table, which ends when the table is altered or dropped."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from replay_common.errors import TableDroppedError
from replay_common.settings import TableSpec
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame
from replay_common.wire.schemas import write_spec
from replay_server.rpc.outlet import Outlet
from replay_server.shard.served import Served

Write = Callable[..., Awaitable[None]]


class _ChangedError(Exception):
    pass


@contextlib.contextmanager
def until_changed(served: Served[Any], outlet: Outlet) -> Iterator[Write]:
    """Gives what writes a response. A change leaves the block at whatever else it awaits then.

    That is as safe as a broken connection is. A write must finish, or gRPC can't end the call.
    """
    task = asyncio.current_task()
    assert task is not None
    is_writing = is_changed = is_cancelled = False

    def end() -> None:
        nonlocal is_changed, is_cancelled
        served.streams.discard(end)
        is_changed, is_cancelled = True, not is_writing and task.cancel()

    async def write(response: Frame, attachments: Sequence[Frame] = ()) -> None:
        nonlocal is_writing
        is_writing = True
        await outlet.send(response, attachments)
        is_writing = False
        if is_changed:
            raise _ChangedError

    served.streams.add(end)
    try:
        yield write
    except _ChangedError:
        pass
    except asyncio.CancelledError:
        if not is_cancelled or task.uncancel():
            raise
    finally:
        served.streams.discard(end)
    if served.is_dropped:
        raise dropped(served.spec.name)


def dropped(name: str) -> TableDroppedError:
    return TableDroppedError(f"table {name!r} was dropped")


def introduce(message: pb.TableSpec, spec: TableSpec) -> None:
    """Fills in the spec of a stream's first response."""
    message.CopyFrom(write_spec(spec))
    message.id = spec.id
