"""The table behind a drop-in buffer, on a server of the buffer's own or on one that is running."""

import contextlib
import logging
import multiprocessing.util
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from replay_client import Actor, InvalidInputError, Learner, ReplayError
from replay_client.reading import read_pages
from replay_client.session.stream import refusal_error
from replay_client.writing.lanes import Lanes
from replay_common.schema import Schema
from replay_common.steps import Steps
from replay_common.wire import replay_pb2 as pb
from replay_server import Server, Table
from replay_server.integrations._blocks import Block, blocks_of

log = logging.getLogger("replay_server")


class Storage:
    """Connected clients. `capacity` is for the server that it starts if there is no address."""

    def __init__(self, address: str | Sequence[str] | None, table: str, capacity: int) -> None:
        # Scripts seed NumPy's global generator, and expect that to fix their samples.
        seed = int(np.random.randint(2**31 - 1))  # noqa: NPY002
        self._table = table
        with contextlib.ExitStack() as stack:
            if address is None:
                server = Server([Table(table, capacity=capacity)], seed=seed)
                address = stack.enter_context(server).address
            self.learner = stack.enter_context(Learner(address, seed=seed))
            self.actor = stack.enter_context(Actor(address))
            if (kind := self.learner.info(table).kind) != "uniform":
                raise InvalidInputError(
                    f"table {table!r} is {kind}, but a drop-in buffer needs a uniform one"
                )
            resources = stack.pop_all()
        self.close = resources.close
        # At exit, the clients and the server see to themselves.
        weakref.finalize(self, _close_dropped, resources).atexit = False

    def blocks(self) -> Iterator[Block]:
        """All that a one-shard table holds, oldest first."""
        self.actor.flush()
        return blocks_of(read_pages(self.learner, self._table, shard=0))

    def fill(self, schema: Schema, inserts: Iterable[Steps]) -> None:
        """Stores runs in the order of their stamps, and truncates the episodes left open.

        An actor's own calls can't interleave episodes without Python for each step.
        """
        refusals: list[pb.Refusal] = []
        episodes: set[int] = set()
        deadline = self.actor._session.deadline
        cluster = self.actor._session.cluster(deadline())
        lanes = Lanes(cluster, self._table, schema, 0, refusals.append)
        try:
            for steps in inserts:
                assert steps.runs is not None
                episodes.update(steps.runs["episode"].tolist())
                lanes.wait_for_confirmation(deadline())  # so that requests don't pile up
                lanes.send(steps, None, [])
            lanes.send(None, None, list(episodes))  # which passes over those that have ended
            lanes.wait_for_confirmation(deadline())
        finally:
            for stream in lanes.streams:
                stream.close()
        if refusals:
            raise refusal_error(refusals[0], "the saved transitions were not all stored: ")


def _close_dropped(resources: contextlib.ExitStack) -> None:
    def close() -> None:
        try:
            resources.close()
        except ReplayError as error:
            log.error("while closing a dropped buffer: %s", error)

    # The collector may be running on one of the very threads that closing waits for.
    closing = threading.Thread(target=close, name="replay close")
    closing.start()
    # Or a multiprocessing child that returns now would close the clients a second time, at once.
    multiprocessing.util.Finalize(None, closing.join, exitpriority=20)
