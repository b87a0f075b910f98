"""The table behind a drop-in buffer, on a server of the buffer's own or on one that is running."""

import contextlib
import functools
import logging
import multiprocessing.util
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from replay_client import Actor, InvalidInputError, Learner, ReplayError
from replay_client.reading import read_pages, table_schema, table_spec
from replay_common.arrays import Array
from replay_common.kinds import Traits
from replay_common.nests import leaves
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_server import Server, Table
from replay_server.integrations._blocks import TransitionRows, blocks_of
from replay_server.integrations._stock import Stock

log = logging.getLogger("replay_server")


class BufferStorage:
    """Connected clients. `capacity` is for the server that it starts if there is no address.

    `schema` is what the buffer will write.
    """

    def __init__(
        self, address: str | Sequence[str] | None, table: str, capacity: int, schema: Schema
    ) -> None:
        # Scripts seed NumPy's global generator, and expect that to fix their samples.
        seed = int(np.random.randint(2**31 - 1))  # noqa: NPY002
        self._table = table
        self.stock: Stock | None = None
        with contextlib.ExitStack() as stack:
            if address is None:
                server = Server([Table(table, capacity=capacity)], seed=seed, in_process=True)
                self.stock = Stock(table, capacity, seed, functools.partial(_columns_of, schema))
                address = stack.enter_context(server).address
            self.learner = stack.enter_context(Learner(address, seed=seed))
            self.actor = stack.enter_context(Actor(address))
            if (spec := table_spec(self.learner, table)).traits != Traits():
                kind = "a queue" if spec.traits.queue else spec.kind
                raise InvalidInputError(
                    f"table {table!r} is {kind}, but a drop-in buffer needs a uniform one"
                )
            _refuse_varying_shapes(spec, table_schema(self.learner, table), schema)
            resources = stack.pop_all()
        self.close = resources.close
        # Not at exit, where the clients and the server close themselves.
        weakref.finalize(self, _close_dropped, resources).atexit = False

    def blocks(self) -> Iterator[TransitionRows]:
        """All that a one-shard table holds, oldest first."""
        self.actor.flush()
        return blocks_of(read_pages(self.learner, self._table, shard=0))


def _columns_of(schema: Schema, data: Any) -> list[Array]:
    obs = [
        leaf for name in ("obs", "next_obs") for _, leaf in leaves(schema.parts["obs"], data[name])
    ]
    return [*obs, data["action"], data["reward"], data["terminated"]]


def _refuse_varying_shapes(spec: TableSpec, schema: Schema | None, ours: Schema) -> None:
    """JPEG pictures come back as arrays, so they will do, as will the buffer's own text."""
    others = [field for field in schema.fields if field not in ours.fields] if schema else []
    held = [str(field) for field in others if field.varies and not field.row_bytes]
    if varying := held or [f"ragged {path}" for path in spec.ragged]:
        raise InvalidInputError(
            f"table {spec.name!r} has {varying[0]}, but a drop-in buffer needs arrays of one "
            f"shape: give it another table, or use Actor and Learner"
        )


def _close_dropped(resources: contextlib.ExitStack) -> None:
    def close() -> None:
        try:
            resources.close()
        except ReplayError as error:
            log.error("while closing a dropped buffer: %s", error)

    # The collector may be running on one of the very threads that closing waits for.
    closing = threading.Thread(target=close, name="replay close")
    closing.start()
    # A multiprocessing child that ends now must wait, or it would close the clients a second time.
    multiprocessing.util.Finalize(None, closing.join, exitpriority=20)
