"""The shards of a cluster and the tables that they serve."""

import functools
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from replay_client.cluster.discovery import discover, settled
from replay_client.cluster.patience import Patience
from replay_client.cluster.shard import Access, Shard
from replay_client.cluster.shield import shielded
from replay_client.data.spec import TableSpec, table_named
from replay_client.wire import replay_pb2 as pb
from replay_client.wire.schemas import read_spec

_DOWN_SHARD_WAIT = 0.25  # seconds that a call gives a shard that was down to show that it is back


class Cluster:
    def __init__(self, addresses: list[str], access: Access, patience: Patience) -> None:
        self.shards, view = shielded(lambda: discover(addresses, access, patience), patience)
        self.tables = {table.name: read_spec(table, len(self.shards)) for table in view.tables}
        self._connect_timeout = access.connect_timeout

    def adopt(self, spec: pb.TableSpec) -> None:
        """Call this as a stream opens: the shard may have restarted with other settings."""
        if spec.name in self.tables:
            self.tables[spec.name] = read_spec(spec, len(self.shards))

    def refresh(self, patience: Patience) -> None:
        """Learns of the tables that the shards have gained in a restart."""
        for reply in self.ask("Describe", pb.DescribeRequest(), patience).values():
            told = {table.name: read_spec(table, len(self.shards)) for table in reply.tables}
            self.tables = self.tables | told

    def table(self, name: str, patience: Patience | None = None) -> TableSpec:
        if isinstance(name, str) and name not in self.tables:
            self.refresh(patience or Patience(None, self._connect_timeout, lambda: False))
        return table_named(name, self.tables)

    @property
    def live(self) -> list[Shard]:
        return [shard for shard in self.shards if shard.up]

    def place(self, shard: Shard) -> pb.Place:
        return pb.Place(index=shard.index, shards=len(self.shards))

    def ask(
        self, method: str, request: Any, patience: Patience, shards: Sequence[Shard] = ()
    ) -> dict[int, Any]:
        """The replies of all these shards that are up, by index: at least one."""
        shards = shards or self.shards
        attempt = functools.partial(self._ask_once, method, request, patience, shards)
        while not (replies := shielded(attempt, patience)):
            patience.check_silent(shards)
            time.sleep(patience.tick)
        return replies

    def _ask_once(
        self, method: str, request: Any, patience: Patience, shards: Sequence[Shard]
    ) -> dict[int, Any]:
        start, timeout = time.monotonic(), max(patience.connect_timeout, 1)
        calls = {settled(shard.call(method, request, timeout)): shard for shard in shards}
        pending = set(calls)
        while pending := wait(pending, patience.tick, FIRST_COMPLETED).not_done:
            all_down = not any(calls[future].up for future in pending)
            if (
                all_down
                and len(pending) < len(calls)
                and time.monotonic() > start + _DOWN_SHARD_WAIT
            ):
                break
            if all_down and len(pending) == len(calls):
                patience.check_silent(shards)
            patience.check(f"no answer yet from {calls[next(iter(pending))]}", answer_due=True)
        replies = {}
        for future, shard in calls.items():
            if future in pending:
                continue
            call = future.result()
            if call.exception() is None:
                if (shard.down_since or 0) < start:  # or it was lost after it answered
                    shard.heard()
                replies[shard.index] = call.result()
            elif error := shard.failed(call):
                raise error
        return replies

    def wait_for_any(
        self, method: str, requests: dict[int, Any], reason: str, patience: Patience
    ) -> None:
        """Until one of these long calls ends, for whatever cause, or a shard comes or goes."""
        shielded(lambda: self._wait_for_any(method, requests, reason, patience), patience)

    def _wait_for_any(
        self, method: str, requests: dict[int, Any], reason: str, patience: Patience
    ) -> None:
        live = self.live
        calls = [self.shards[index].call(method, request) for index, request in requests.items()]
        try:
            futures = [settled(call) for call in calls]
            patience.check(reason)
            while not wait(futures, patience.tick, FIRST_COMPLETED).done and live == self.live:
                patience.check(reason)
        finally:
            for call in calls:
                call.cancel()

    def close(self) -> None:
        for shard in self.shards:
            shard.close()
