"""The client that draws batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from replay_client.batch import Anneal, Batch
from replay_client.client import Client
from replay_client.drawing.newest import newest
from replay_client.drawing.prefetch import Batches
from replay_client.drawing.sample_link import SampleLink
from replay_client.drawing.sampler import Sampler
from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.session import Session
from replay_client.weights import publish
from replay_common import limits
from replay_common.arrays import as_array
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
    ) -> None:
        super().__init__(address, token=token, connect_timeout=connect_timeout, tls=tls)
        self._seed = None if seed is None else limits.whole_number("seed", seed, 0)

    def sample(
        self,
        table: str,
        batch_size: int,
        *,
        view: View | None = None,
        fields: Iterable[str] | None = None,
        beta: float | Anneal = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> Batch:
        """One batch, which reflects every update that this learner has made.

        `fields` names the parts of its data to bring, by paths such as "obs.camera".
        """
        deadline, beta = self._session.deadline(timeout), _checked_beta(beta)
        sampler = self._sampler(table, batch_size, view, fields, replace, deadline)
        return sampler.draw(1, deadline)[0].weighted(beta)

    def batches(
        self,
        table: str,
        batch_size: int,
        *,
        prefetch: int = 4,
        view: View | None = None,
        fields: Iterable[str] | None = None,
        beta: float | Anneal = 0.4,
        replace: bool = True,
        timeout: float | None = None,
    ) -> Iterator[Batch]:
        """Endless batches, never more than `prefetch` ahead. `timeout` is for each one."""
        deadline, beta = self._session.deadline(timeout), _checked_beta(beta)
        prefetch = limits.whole_number("prefetch", prefetch, 1)
        sampler = self._sampler(table, batch_size, view, fields, replace, deadline)
        return Batches(self, sampler, beta, prefetch, timeout)

    def update_priorities(self, table: str, keys: Any, priorities: Any) -> None:
        """Checks at once, and sends in the background. Of repeated keys the last wins."""
        link = self._link(table)
        given = as_array(keys, "keys")
        if given.ndim != 1 or (given.dtype.kind not in "iu" and given.size):
            raise InvalidInputError(
                f"keys: expected a batch's int64 keys, along one axis; "
                f"got {given.dtype} of shape {given.shape}"
            )
        if given.dtype.itemsize < 8 and given.size:
            raise InvalidInputError(
                f"keys: expected int64, got {given.dtype}, which has cut them short "
                f"(as JAX does): keep batch.keys in NumPy"
            )
        magnitudes = checked_priorities(priorities, len(given), "keys", link.spec.max_priority)
        link.update(given.astype(np.int64), magnitudes)

    def last(self, table: str, timeout: float | None = None) -> Any:
        """The newest item or one-step transition, without a batch axis. It is not a draw."""
        deadline = self._session.deadline(timeout)
        return newest(self._session.cluster(deadline), table, deadline)

    def publish(self, weights: Any) -> int:
        """Makes nested arrays, such as a `state_dict`, what `Actor.weights` gives.

        Returns their version once shards hold them. Versions rise, but not by ones.
        Leaves that are the same memory, such as tied embeddings, are sent once and stay tied.
        """
        deadline = self._session.deadline()
        return publish(self._session.cluster(deadline), weights, deadline)

    def _sampler(
        self,
        table: str,
        batch_size: int,
        view: View | None,
        fields: Iterable[str] | None,
        replace: bool,
        deadline: Deadline,
    ) -> Sampler:
        batch_size = limits.whole_number("batch_size", batch_size, 1)
        return Sampler(
            self._link(table, deadline), batch_size, view, not replace, checked_paths(fields)
        )

    def _new_link(self, session: Session, cluster: Cluster, table: str) -> SampleLink:
        return SampleLink(session, cluster, table, self._seed)


def _checked_beta(beta: float | Anneal) -> float | Anneal:
    return beta if isinstance(beta, Anneal) else limits.real_number("beta", beta, 0, 1)
