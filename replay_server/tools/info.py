"""What `replay-server info` prints: the counters of each table, and the stages of each queue."""

import dataclasses
import json
from collections.abc import Iterator

from rich.filesize import decimal

from replay_client import Admin, ShardInfo, TableInfo
from replay_server.tools.stages import STAGE_FIGURES, down, holdup, home_of, stage_rows
from replay_server.tools.terminal import print_grid, say

_COUNTERS = (
    "size",
    "capacity",
    "bytes",
    "episodes",
    "inserted",
    "sampled",
    "evicted",
    "dropped",
    "stale_updates",
)
_OF_A_QUEUE = ("size", "capacity", "bytes", "inserted", "finished", "dropped", "redelivered")


def print_tables(client: Admin, as_json: bool) -> None:
    everything = [client.info(name) for name in client.tables()]
    if as_json:
        print(json.dumps({"tables": list(map(dataclasses.asdict, everything))}, indent=2))
        return
    if not everything:
        say("The server has no tables.")
    tables = [each for each in everything if not each.stages]
    queues = [each for each in everything if each.stages]
    if tables:
        print_grid(("table", "kind"), _COUNTERS, (row for table in tables for row in _rows(table)))
        _print_waiting(tables)
    if tables and queues:
        print()
    if queues:
        _print_queues(queues)


def _print_queues(queues: list[TableInfo]) -> None:
    print_grid(("queue", "shard", "input"), _OF_A_QUEUE, map(_queue_row, queues))
    print()
    if up := [queue for queue in queues if home_of(queue).up]:
        rows = (row for queue in up for row in stage_rows(queue.name, queue.stages))
        print_grid(("queue", "stage"), STAGE_FIGURES, rows)
    for queue in queues:
        if queue not in up:
            say(down(queue.name, home_of(queue).index))
        elif queue.waiting:
            print()
            say(holdup(queue.name, queue.stages, queue.waiting))
            _print_waiting([queue])


def _print_waiting(tables: list[TableInfo]) -> None:
    for table in tables:
        for reason in table.waiting:
            say(f"{table.name}: {reason}")


def _rows(table: TableInfo) -> Iterator[list[str]]:
    yield [table.name, table.kind, *_figures(table, _COUNTERS)]
    if len(table.shards) > 1:
        for shard in table.shards:
            figures = _figures(shard, _COUNTERS) if shard.up else ["down"]
            yield [f"  shard {shard.index}", shard.address, *figures]


def _queue_row(queue: TableInfo) -> list[str]:
    if not (home := home_of(queue)).up:
        return [queue.name, str(home.index), "down"]
    state = "ended" if queue.ended else "open"
    return [queue.name, str(home.index), state, *_figures(queue, _OF_A_QUEUE)]


def _figures(counters: TableInfo | ShardInfo, names: tuple[str, ...]) -> list[str]:
    return [
        decimal(counters.bytes) if name == "bytes" else f"{getattr(counters, name):,}"
        for name in names
    ]
