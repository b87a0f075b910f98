"""Asks every shard for its figures, and remembers the last few answers."""

import collections
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from replay_client import Admin, ReplayError
from replay_client.reading import StatsReader
from replay_common.settings import TableSpec
from replay_common.wire import replay_pb2 as pb

_WINDOW = 5  # polls that rates are taken over


@dataclass(frozen=True)
class StatsSpan:
    """Two answers with no restart or change between them. Just after one they are the same."""

    before: pb.StatsResponse
    after: pb.StatsResponse

    @property
    def seconds(self) -> float:
        return self.after.uptime - self.before.uptime

    def rate(self, growth: float) -> float:
        return max(growth, 0) / self.seconds if self.seconds else 0


@dataclass(frozen=True)
class Reading:
    tables: dict[str, TableSpec]
    addresses: list[str]
    spans: dict[int, StatsSpan]  # by index, for the shards that are up


def _run_of(answer: pb.StatsResponse) -> object:
    """Rates can't be taken across a restart or an admin's change."""
    return answer.started, answer.digest, [table.name for table in answer.tables]


class Watcher:
    def __init__(self, client: Admin) -> None:
        self._client = client
        self._reader = StatsReader(client)
        self._history: dict[int, collections.deque[pb.StatsResponse]]
        self._history = collections.defaultdict(lambda: collections.deque(maxlen=_WINDOW + 1))

    def poll(self) -> Reading:
        answers = self._reader.read()
        restarted = [
            index
            for index, answer in answers.items()
            if index in self._history and _run_of(self._history[index][-1]) != _run_of(answer)
        ]
        for index in restarted:
            del self._history[index]
        if restarted:  # perhaps with other tables, or more shards
            with contextlib.suppress(ReplayError):
                found = StatsReader(self._client)
                self._reader.close()
                self._reader = found
            return self.poll()
        for index, answer in answers.items():
            self._history[index].append(answer)
        spans = {
            index: StatsSpan(self._history[index][0], answer) for index, answer in answers.items()
        }
        return Reading(self._reader.tables, self._reader.addresses, spans)

    def readings(self, interval: float) -> Iterator[Reading]:
        while True:
            time.sleep(interval)
            yield self.poll()

    def close(self) -> None:
        self._reader.close()
