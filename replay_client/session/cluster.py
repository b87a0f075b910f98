"""The shards of a cluster and the tables that they serve."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from replay_client.session.deadline import Deadline
from replay_client.session.discovery import discover
from replay_client.session.interrupts import off_main_thread
from replay_client.session.shard import Shard
from replay_common.connection import Access
from replay_common.draws import Shortfall
from replay_common.schema import Schema
from replay_common.settings import TableSpec, table_named
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import read_schema, read_spec

_DOWN_SHARD_WAIT = 0.25  # seconds that a call gives a shard that was down to show that it is back


class Cluster:
    def __init__(self, addresses: list[str], access: Access, deadline: Deadline) -> None:
        find = functools.partial(discover, addresses, access, deadline)
        self.shards, tables = off_main_thread(find, deadline)
        self.tables = self._read_specs(tables)  # with those that are gone, for their links' sake
        self._names = list(self.tables)
        self.on_dropped: Callable[[Any], None] = lambda stream: None

    def _read_specs(self, tables: Sequence[pb.TableSpec]) -> dict[str, TableSpec]:
        return {table.name: read_spec(table, len(self.shards)) for table in tables}

    def update_spec(self, spec: pb.TableSpec) -> None:
        """Call this whenever a shard tells a table's settings, since they may have changed."""
        if spec.name in self.tables:
            self.tables |= self._read_specs([spec])

    def refresh(self, deadline: Deadline) -> list[str]:
        """The names of the tables that there are now."""
        found: dict[str, TableSpec] = {}
        for reply in self.ask("Describe", pb.DescribeRequest(), deadline).values():
            found |= self._read_specs(reply.tables)
        self.tables, self._names = self.tables | found, list(found)
        return self._names

    def table(self, name: str, deadline: Deadline, fresh: bool = False) -> TableSpec:
        if isinstance(name, str) and (fresh or name not in self._names):
            self.refresh(deadline)
        names, tables = self._names, self.tables
        return table_named(name, {each: tables[each] for each in names})

    def schema(self, table: str, deadline: Deadline) -> Schema | None:
        """None until the table's first insert."""
        replies = self.ask("Declare", pb.DeclareRequest(table=table), deadline).values()
        return next((read_schema(each.schema) for each in replies if each.HasField("schema")), None)

    @property
    def live(self) -> list[Shard]:
        return [shard for shard in self.shards if shard.up]

    def ask(
        self, method: str, request: Any, deadline: Deadline, shards: Sequence[Shard] = ()
    ) -> dict[int, Any]:
        """The replies of all these shards that are up, by index: at least one."""
        shards = shards or self.shards
        attempt = functools.partial(_ask_once, shards, method, request, deadline)
        while not (replies := off_main_thread(attempt, deadline)):
            deadline.check_silent(shards)
            time.sleep(deadline.interval)
        return replies

    def wait_for_change(
        self, versions: dict[str, dict[int, int]], shortfall: Shortfall, deadline: Deadline
    ) -> None:
        """Until a shard has a later version of one of these tables, or a shard comes or goes."""
        reason, lacks_data = shortfall.reason, shortfall.lacks_data
        requests = [
            (index, pb.WaitRequest(table=name, version=each, lacks_data=lacks_data, reason=reason))
            for name, by_shard in versions.items()
            for index, each in by_shard.items()
        ]
        self.wait_for_any("Wait", requests, reason, deadline)

    def wait_for_any(
        self, method: str, requests: Iterable[tuple[int, Any]], reason: str, deadline: Deadline
    ) -> None:
        """Until one of these long calls ends, for whatever cause, or a shard comes or goes."""

        def call_and_wait() -> None:
            live = self.live
            calls = [self.shards[n].connection.call(method, each) for n, each in requests]
            try:
                deadline.check(reason)
                while (
                    not wait(calls, deadline.interval, FIRST_COMPLETED).done and live == self.live
                ):
                    deadline.check(reason)
            finally:
                for call in calls:
                    call.cancel()

        off_main_thread(call_and_wait, deadline)

    def close(self) -> None:
        for shard in self.shards:
            shard.close()


def _ask_once(
    shards: Sequence[Shard], method: str, request: Any, deadline: Deadline
) -> dict[int, Any]:
    start, timeout = time.monotonic(), max(deadline.connect_timeout, 1)
    calls = {shard.connection.call(method, request, timeout): shard for shard in shards}
    pending = set(calls)
    while pending := wait(pending, deadline.interval, FIRST_COMPLETED).not_done:
        if not any(calls[call].up for call in pending):
            if len(pending) == len(calls):
                deadline.check_silent(shards)
            elif time.monotonic() > start + _DOWN_SHARD_WAIT:
                break
        deadline.check(f"no answer yet from {calls[next(iter(pending))]}", answer_due=True)
    replies = {}
    for call, shard in calls.items():
        if call not in pending and (reply := shard.reply(call)) is not None:
            if (shard.down_since or 0) < start:  # if it went down after answering, it stays down
                shard.mark_up()
            replies[shard.index] = reply
    return replies
