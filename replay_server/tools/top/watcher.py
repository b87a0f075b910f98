"""Asks every shard for its figures, and remembers the last few answers."""

import collections
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from replay_client import Learner, ReplayError
from replay_client.session.cluster import Cluster
from replay_client.session.interrupts import shielded
from replay_common.settings import TableSpec
from replay_common.wire import replay_pb2 as pb

_WINDOW = 5  # polls that rates are taken over
_DOWN_SHARD_WAIT = 1.0  # seconds; every view waits for a shard that hangs


@dataclass(frozen=True)
class Span:
    """Two answers from one run of a shard's process. Just after a start they are the same."""

    before: pb.StatsResponse
    after: pb.StatsResponse

    @property
    def seconds(self) -> float:
        return self.after.uptime - self.before.uptime

    def rate(self, growth: float) -> float:
        return growth / self.seconds if self.seconds else 0


@dataclass(frozen=True)
class Reading:
    tables: dict[str, TableSpec]
    addresses: list[str]
    spans: dict[int, Span]  # by index, for the shards that are up


class Watcher:
    def __init__(self, client: Learner) -> None:
        self._client = client
        self._cluster = self._discover()
        self._history: dict[int, collections.deque[pb.StatsResponse]]
        self._history = collections.defaultdict(lambda: collections.deque(maxlen=_WINDOW + 1))

    def poll(self) -> Reading:
        answers = shielded(self._ask, self._client._session.deadline())
        restarted = [
            index
            for index, answer in answers.items()
            if index in self._history and self._history[index][-1].started != answer.started
        ]
        for index in restarted:
            del self._history[index]
        if restarted:  # perhaps with other tables, or more shards
            with contextlib.suppress(ReplayError):
                found = self._discover()
                self._cluster.close()
                self._cluster = found
            return self.poll()
        for index, answer in answers.items():
            self._history[index].append(answer)
        return Reading(
            self._cluster.tables,
            [shard.address for shard in self._cluster.shards],
            {index: Span(self._history[index][0], answer) for index, answer in answers.items()},
        )

    def readings(self, interval: float) -> Iterator[Reading]:
        while True:
            time.sleep(interval)
            yield self.poll()

    def close(self) -> None:
        self._cluster.close()

    def _discover(self) -> Cluster:
        client = self._client
        return Cluster(client._addresses, client._access, client._session.deadline())

    def _ask(self) -> dict[int, pb.StatsResponse]:
        """Unlike `Cluster.ask`, this does not wait for a cluster that is down altogether."""
        shards, answers = self._cluster.shards, {}
        patient = max(self._client._access.connect_timeout, _DOWN_SHARD_WAIT)
        calls = [
            shard.connection.call(
                "Stats", pb.StatsRequest(), patient if shard.up else _DOWN_SHARD_WAIT
            )
            for shard in shards
        ]
        for shard, call in zip(shards, calls, strict=True):
            if (reply := shard.reply(call)) is not None:
                shard.mark_up()
                answers[shard.index] = reply
        return answers
