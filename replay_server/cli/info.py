"""`replay-server info`."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from rich.filesize import decimal

from replay_client import ShardInfo, TableInfo
from replay_server.cli.connecting import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Address, Timeout, connect
from replay_server.cli.options import TlsCa, TlsCert, TlsKey, TokenFile
from replay_server.tools.terminal import print_grid, printable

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


def info(
    address: Address = DEFAULT_ADDRESS,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Print a running server's tables, and who waits on them."""
    with connect(address, timeout, token_file, tls_ca, tls_cert, tls_key) as learner:
        tables = [learner.info(name) for name in learner.tables()]
    if as_json:
        typer.echo(json.dumps({"tables": list(map(dataclasses.asdict, tables))}, indent=2))
    else:
        print_tables(tables)


def print_tables(tables: Sequence[TableInfo]) -> None:
    print_grid(("table", "kind"), _COUNTERS, (row for table in tables for row in _rows(table)))
    for table in tables:
        for reason in table.waiting:
            typer.echo(printable(f"{table.name}: {reason}"))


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
