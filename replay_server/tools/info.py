"""What `replay-server info` prints: the counters of each table."""

import dataclasses
import json
from collections.abc import Iterator

from rich.filesize import decimal

from replay_client import Learner, ShardInfo, TableInfo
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


def print_tables(client: Learner, as_json: bool) -> None:
    tables = [client.info(name) for name in client.tables()]
    if as_json:
        print(json.dumps({"tables": list(map(dataclasses.asdict, tables))}, indent=2))
        return
    print_grid(("table", "kind"), _COUNTERS, (row for table in tables for row in _rows(table)))
    for table in tables:
        for reason in table.waiting:
            say(f"{table.name}: {reason}")


def _rows(table: TableInfo) -> Iterator[list[str]]:
    yield [table.name, table.kind, *_figures(table)]
    if len(table.shards) > 1:
        for shard in table.shards:
            figures = _figures(shard) if shard.up else ["down"]
            yield [f"  shard {shard.index}", shard.address, *figures]


def _figures(counters: TableInfo | ShardInfo) -> list[str]:
    return [
        decimal(counters.bytes) if name == "bytes" else f"{getattr(counters, name):,}"
        for name in _COUNTERS
    ]
