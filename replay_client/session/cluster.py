"""The shards of a cluster and the tables that they serve."""

import functools
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from replay_client.session.deadline import Deadline
from replay_client.session.discovery import discover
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

    def adopt(self, spec: pb.TableSpec) -> None:
        """Call this as a stream opens: the shard may have restarted with other settings."""
        if spec.name in self.tables:
            self.tables[spec.name] = read_spec(spec, len(self.shards))

    def refresh(self, deadline: Deadline) -> None:
        """Learns of the tables that the shards have gained in a restart."""
        for reply in self.ask("Describe", pb.DescribeRequest(), deadline).values():
            told = {table.name: read_spec(table, len(self.shards)) for table in reply.tables}
            self.tables = self.tables | told

    def table(self, name: str, deadline: Deadline) -> TableSpec:
        if isinstance(name, str) and name not in self.tables:
            self.refresh(deadline)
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
        calls = {shard.connection.call(method, request, timeout): shard for shard in shards}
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
        for call, shard in calls.items():
            if call not in pending and (reply := shard.reply(call)) is not None:
                if (shard.down_since or 0) < start:  # if it went down since, it stays down
                    shard.mark_up()
                replies[shard.index] = reply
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
        calls = [self.shards[n].connection.call(method, each) for n, each in requests.items()]
        try:
            deadline.check(reason)
            while not wait(calls, deadline.tick, FIRST_COMPLETED).done and live == self.live:
                deadline.check(reason)
        finally:
            for call in calls:
                call.cancel()

    def close(self) -> None:
        for shard in self.shards:
            shard.close()
