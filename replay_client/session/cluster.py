"""The shards of a cluster and the tables that they serve."""

import functools
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from replay_client.session.deadline import Deadline
from replay_client.session.discovery import discover, settled
from replay_client.session.interrupts import shielded
from replay_client.session.shard import Shard
from replay_common.connection import Access
from replay_common.settings import TableSpec, table_named
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import read_spec

_DOWN_SHARD_WAIT = 0.25  # seconds that a call gives a shard that was down to show that it is back


class Cluster:
    def __init__(self, addresses: list[str], access: Access, deadline: Deadline) -> None:
        self.shards, view = shielded(lambda: discover(addresses, access, deadline), deadline)
        self.tables = {table.name: read_spec(table, len(self.shards)) for table in view.tables}
        self._connect_timeout = access.connect_timeout

    def adopt(self, spec: pb.TableSpec) -> None:
        """Call this as a stream opens: the shard may have restarted with other settings."""
        if spec.name in self.tables:
            self.tables[spec.name] = read_spec(spec, len(self.shards))

    def refresh(self, deadline: Deadline) -> None:
        """Learns of the tables that the shards have gained in a restart."""
        for reply in self.ask("Describe", pb.DescribeRequest(), deadline).values():
            told = {table.name: read_spec(table, len(self.shards)) for table in reply.tables}
            self.tables = self.tables | told

    def table(self, name: str, deadline: Deadline | None = None) -> TableSpec:
        if isinstance(name, str) and name not in self.tables:
            self.refresh(deadline or Deadline(None, self._connect_timeout, lambda: False))
        return table_named(name, self.tables)

    @property
    def live(self) -> list[Shard]:
        return [shard for shard in self.shards if shard.up]

    def place(self, shard: Shard) -> pb.Place:
        return pb.Place(index=shard.index, shards=len(self.shards))

    def ask(
        self, method: str, request: Any, deadline: Deadline, shards: Sequence[Shard] = ()
    ) -> dict[int, Any]:
        """The replies of all these shards that are up, by index: at least one."""
        shards = shards or self.shards
        attempt = functools.partial(self._ask_once, method, request, deadline, shards)
        while not (replies := shielded(attempt, deadline)):
            deadline.check_silent(shards)
            time.sleep(deadline.tick)
        return replies

    def _ask_once(
        self, method: str, request: Any, deadline: Deadline, shards: Sequence[Shard]
    ) -> dict[int, Any]:
        start, timeout = time.monotonic(), max(deadline.connect_timeout, 1)
        calls = {settled(shard.call(method, request, timeout)): shard for shard in shards}
        pending = set(calls)
        while pending := wait(pending, deadline.tick, FIRST_COMPLETED).not_done:
            all_down = not any(calls[future].up for future in pending)
            if (
                all_down
                and len(pending) < len(calls)
                and time.monotonic() > start + _DOWN_SHARD_WAIT
            ):
                break
            if all_down and len(pending) == len(calls):
                deadline.check_silent(shards)
            deadline.check(f"no answer yet from {calls[next(iter(pending))]}", answer_due=True)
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
        self, method: str, requests: dict[int, Any], reason: str, deadline: Deadline
    ) -> None:
        """Until one of these long calls ends, for whatever cause, or a shard comes or goes."""
        shielded(lambda: self._wait_for_any(method, requests, reason, deadline), deadline)

    def _wait_for_any(
        self, method: str, requests: dict[int, Any], reason: str, deadline: Deadline
    ) -> None:
        live = self.live
        calls = [self.shards[index].call(method, request) for index, request in requests.items()]
        try:
            futures = [settled(call) for call in calls]
            deadline.check(reason)
            while not wait(futures, deadline.tick, FIRST_COMPLETED).done and live == self.live:
                deadline.check(reason)
        finally:
            for call in calls:
                call.cancel()

    def close(self) -> None:
        for shard in self.shards:
            shard.close()
