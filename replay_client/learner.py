"""The client that draws batches."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replay_client.batch import Anneal, Batch
from replay_client.client import Client
from replay_client.drawing.last import last_item
from replay_client.drawing.mixture import Mixture, checked_shares
from replay_client.drawing.prefetch import Batches
from replay_client.drawing.sample_link import SampleLink
from replay_client.drawing.sampler import Sampler
from replay_client.drawing.updates import by_table, checked_keys, written_fields
from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.session import Session
from replay_client.weights import publish
from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import InvalidInputError
from replay_common.priorities import checked_priorities
from replay_common.tls import TLS
from replay_common.views.choice import checked_paths
from replay_common.views.view import View


class Learner(Client[SampleLink]):
    """Draws from all the shards as if from one table.

    A draw waits for data as long as the server lives, and logs why every 30 s. With a `timeout`
    it raises `ReplayTimeoutError` with that reason.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        connect_timeout: float = 30,
        seed: int | None = None,
        tls: TLS | None = None,
        transport: str | None = None,
    ) -> None:
        super().__init__(
            address, token=token, connect_timeout=connect_timeout, tls=tls, transport=transport
        )
        self._seed = None if seed is None else limits.whole_number("seed", seed, 0)

    def sample(
        self,
        table: str | Mapping[str, float],
        batch_size: int,
        *,
        view: View | None = None,
        fields: Iterable[str] | None = None,
        newest: int | None = None,
        beta: float | Anneal = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> Batch:
        """One batch, which reflects every update that this learner has made.

        `table` may be a mixture, such as `{"demos": 0.5, "online": 0.5}`. `fields` names the parts
        of the data to bring, by paths such as "obs.camera". `newest` draws only among so many of
        the newest steps.
        """
        deadline, beta = self._session.deadline(timeout), _checked_beta(beta)
        sampler = self._sampler(table, batch_size, view, fields, newest, replace, deadline)
        return sampler.draw(1, deadline)[0].finish(beta)

    def batches(
        self,
        table: str | Mapping[str, float],
        batch_size: int,
        *,
        prefetch: int = 4,
        view: View | None = None,
        fields: Iterable[str] | None = None,
        newest: int | None = None,
        beta: float | Anneal = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> Iterator[Batch]:
        """Endless batches, never more than `prefetch` ahead. `timeout` is for each one."""
        deadline, beta = self._session.deadline(timeout), _checked_beta(beta)
        prefetch = limits.whole_number("prefetch", prefetch, 1)
        sampler = self._sampler(table, batch_size, view, fields, newest, replace, deadline)
        return Batches(self, sampler, beta, prefetch, timeout)

    def update_priorities(self, table: str | Any, keys: Any, priorities: Any) -> None:
        """Checks at once, and sends in the background. Of repeated keys the last wins.

        `table` may be a mixture's `batch.tables`.
        """
        keys = checked_keys(keys, one_axis=True)
        links, most = [], math.inf
        for name, rows in by_table(table, keys).items():
            links.append((link := self._link(name), rows))
            most = min(most, link.spec.max_priority)
        magnitudes = checked_priorities(priorities, len(keys), "keys", most)
        for link, rows in links:
            link.update(keys[rows], {None: magnitudes[rows]})

    def update(self, table: str | Any, keys: Any, data: Any) -> None:
        """Writes back any of a table's `mutable` fields, as `update_priorities` does priorities.

        `data` is nested as it was written, and leads with the shape of `keys`. A key of -1 is
        skipped.
        """
        keys = checked_keys(keys, one_axis=False)
        updates: list[tuple[SampleLink, Array, dict[int | None, Array]]] = []
        for name, rows in by_table(table, keys).items():
            link = self._link(name)
            if not (schema := link.schema(self._session.deadline())):
                raise InvalidInputError(f"table {name!r} has had no insert, so it has no such keys")
            fields = written_fields(link.spec, schema, data, keys.shape)
            chosen = np.zeros(keys.shape, bool)  # this table's keys, but for the padding's
            chosen[rows] = keys[rows] != -1
            updates.append((link, keys[chosen], {n: each[chosen] for n, each in fields.items()}))
        for link, some, values in updates:  # now that all are checked
            link.update(some, values)

    def last(self, table: str, timeout: float | None = None) -> Any:
        """The newest item or one-step transition, without a batch axis. It is not a draw."""
        deadline = self._session.deadline(timeout)
        return last_item(self._session.cluster(deadline), table, deadline)

    def publish(self, weights: Any) -> int:
        """Makes nested arrays, such as a `state_dict`, what `Actor.weights` gives.

        Returns their version once shards hold them. Versions rise, but not by ones.
        Leaves that are the same memory, such as tied embeddings, are sent once and stay tied.
        """
        deadline = self._session.deadline()
        return publish(self._session.cluster(deadline), weights, deadline)

    def _sampler(
        self,
        table: str | Mapping[str, float],
        batch_size: int,
        view: View | None,
        fields: Iterable[str] | None,
        newest: int | None,
        replace: bool,
        deadline: Deadline,
    ) -> Sampler | Mixture:
        batch_size, paths = limits.whole_number("batch_size", batch_size, 1), checked_paths(fields)
        steps = 0 if newest is None else limits.whole_number("newest", newest, 1, 2**63)

        def sampler(name: str, rows: int) -> Sampler:
            return Sampler(self._link(name, deadline), rows, view, not replace, paths, steps)

        if not isinstance(table, Mapping):
            return sampler(table, batch_size)
        for name in table:  # a misspelt name is refused even while its share is 0
            self._link(name, deadline)
        limits.within("steps in one batch", batch_size, limits.MAX_BATCH_STEPS)
        return Mixture(checked_shares(table), batch_size, sampler)

    def _new_link(self, session: Session, cluster: Cluster, table: str) -> SampleLink:
        return SampleLink(session, cluster, table, self._seed)


def _checked_beta(beta: float | Anneal) -> float | Anneal:
    return beta if isinstance(beta, Anneal) else limits.real_number("beta", beta, 0, 1)
