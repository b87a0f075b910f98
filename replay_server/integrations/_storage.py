"""The table behind a drop-in buffer, on a server of the buffer's own or on one that is running."""

import collections
import contextlib
import logging
import multiprocessing.util
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from replay_client import Actor, InvalidInputError, Learner, ReplayError
from replay_client.data.arrays import Array
from replay_client.data.schema import Schema, unflatten
from replay_client.data.steps import TERMINATED
from replay_client.reading import read_pages
from replay_server import Server, Table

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

    def episodes(self) -> Iterator[dict[str, Any]]:
        """All that a one-shard table holds, as `insert_episode` takes it, oldest first."""
        self.actor.flush()
        runs: dict[tuple[int, int], list[list[Array]]] = collections.defaultdict(list)
        endings = {}
        for page in read_pages(self.learner, self._table, shard=0):
            assert page.steps.runs is not None
            schema, columns, start = page.schema, page.columns(), 0
            split = schema.obs_fields
            for number, (writer, name, _, length, ending) in enumerate(page.steps.runs.tolist()):
                pieces, stop = runs[writer, name], start + length
                # A run has one observation more than steps, and repeats the last of the run before.
                seen = slice(start + number + bool(pieces), stop + number + 1)
                rest = [column[start:stop] for column in columns[split:]]
                pieces.append([column[seen] for column in columns[:split]] + rest)
                endings[writer, name], start = ending, stop
        for name, ending in endings.items():
            yield _episode(schema, runs.pop(name), bool(ending & TERMINATED))


def _episode(schema: Schema, pieces: list[list[Array]], terminated: bool) -> dict[str, Any]:
    columns = map(np.concatenate, zip(*pieces, strict=True))
    episode = {part: unflatten(nest, columns) for part, nest in schema.parts.items()}
    last = np.arange(len(episode["reward"]))[::-1] == 0
    return episode | {"terminated": last & terminated, "truncated": last & (not terminated)}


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
