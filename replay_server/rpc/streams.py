"""A stream of requests for one table, which ends when the table is altered or dropped."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from replay_common.errors import TableDroppedError
from replay_common.settings import TableSpec
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import write_spec
from replay_server.shard.served import Served


@contextlib.contextmanager
def until_changed(served: Served[Any]) -> Iterator[None]:
    """Leaves the block at whatever it awaits then. That is as safe as a broken connection is."""
    task, is_ended = asyncio.current_task(), False
    assert task is not None

    def end() -> None:
        nonlocal is_ended
        served.streams.discard(end)
        is_ended = task.cancel()

    served.streams.add(end)
    try:
        yield
    except asyncio.CancelledError:
        if not is_ended or task.uncancel():
            raise
        if served.is_dropped:
            raise dropped(served.spec.name) from None
    finally:
        served.streams.discard(end)


def dropped(name: str) -> TableDroppedError:
    return TableDroppedError(f"table {name!r} was dropped")


def introduce(message: pb.TableSpec, spec: TableSpec) -> None:
    """Fills in the spec of a stream's first response."""
    message.CopyFrom(write_spec(spec))
    message.id = spec.id
