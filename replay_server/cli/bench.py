"""`replay-server bench`."""

import contextlib
from typing import Annotated

import numpy as np
import typer

from replay_client import Actor, InvalidInputError, Learner
from replay_common import limits
from replay_server.cli.options import TlsCa, TlsCert, TlsKey, TokenFile, option
from replay_server.cli.settings import make_tls, read_token
from replay_server.config import Table
from replay_server.server import Server
from replay_server.tools.bench import Figures, Plan, measure
from replay_server.tools.terminal import print_grid

_EMBEDDED_STEPS, _EMBEDDED_BYTES = 1_000_000, 500_000_000
_HEADINGS = ("steps/s", "MB/s", "client CPU µs/step", "median ms", "99th percentile ms")


def bench(
    address: Annotated[
        str | None, option("address", "HOST:PORT", "Any shard. Without it, a server is started.")
    ] = None,
    table: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="A table of its own: noise fixes its schema, and fills it."
        ),
    ] = "bench",
    shards: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Of the server that is started (1).")
    ] = None,
    clients: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Processes.")] = 1,
    obs_bytes: Annotated[
        int, typer.Option(min=1, max=limits.MAX_ITEM_BYTES // 2, metavar="N", help="Of a step.")
    ] = 100,
    batch_size: Annotated[int, typer.Option(min=1, max=limits.MAX_BATCH_STEPS, metavar="N")] = 256,
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="For each row.")] = 2,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Measure how fast a server takes steps and gives transitions."""
    limits.real_number("--seconds", seconds, 0)
    token, tls = read_token(token_file), make_tls(tls_ca, tls_cert, tls_key)
    server_name = address or "started for this run"
    with contextlib.ExitStack() as stack:
        if address is None:
            steps = max(min(_EMBEDDED_STEPS, _EMBEDDED_BYTES // obs_bytes), 4 * (shards or 1))
            tables = [Table(table, "prioritized", steps)]
            server = Server(tables, shards=shards or 1, token=token, tls=tls)
            address = stack.enter_context(server).address
        elif shards is not None:
            raise InvalidInputError(
                "--shards is for the server that bench starts: drop --address and REPLAY_ADDRESS"
            )
        actor = Actor(address, token=token, tls=tls, connect_timeout=10)
        learner = stack.enter_context(Learner(address, token=token, tls=tls, connect_timeout=10))
        _check_table(learner, table)
        plan = Plan(actor, learner, table, obs_bytes, batch_size, seconds)
        try:
            rows = [_row(figures, obs_bytes) for figures in measure(plan, clients)]
        except InvalidInputError as error:
            raise InvalidInputError(
                f"{error}\nThe benchmark needs a roomy table of its own, which is empty or was "
                f"last used with the same --obs-bytes, and a batch that is within the limits"
            ) from None
        info = learner.info(table)
    print_grid(["job"], _HEADINGS, rows)
    updates = ", each with an update" if info.kind == "prioritized" else ""
    typer.echo(
        f"\nServer: {server_name}. Shards: {len(info.shards)}. Clients: {clients}.\n"
        f"Steps in the {info.kind} table: {info.size:,}. Batches of {batch_size:,}{updates}.\n"
        f"MB/s counts observations, of which a drawn transition has two."
    )


def _check_table(learner: Learner, table: str) -> None:
    if table not in learner.tables():
        raise InvalidInputError(
            f"there is no table {table!r}. The benchmark fills one with noise, so give it its "
            f"own: add `--table bench:prioritized:1000000` to the server's command"
        )
    if learner._spec(table).samples_per_insert:
        raise InvalidInputError(
            f"table {table!r} has samples_per_insert, which would make the benchmark wait"
        )


def _row(figures: Figures, obs_bytes: int) -> list[str]:
    megabytes = figures.rate * obs_bytes * (2 if figures.job.startswith("draw") else 1) / 1e6
    row = [figures.job, f"{figures.rate:,.0f}", f"{megabytes:,.1f}", f"{1e6 * figures.cpu:,.2f}"]
    if figures.calls is not None:
        row += [f"{1e3 * each:,.2f}" for each in np.percentile(figures.calls, [50, 99])]
    return row
