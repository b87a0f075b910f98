"""The commands that look at a server or move data. Each imports its tool only when it runs."""

import secrets
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from replay_client import Actor, Admin, InvalidInputError, ReplayError
from replay_common import limits
from replay_server.cli.admin import checkpoint
from replay_server.cli.connection import CREDENTIALS, connect, connects, read_credentials
from replay_server.cli.options import option, with_options
from replay_server.cli.reshard import reshard
from replay_server.cli.signals import stop_on_signals
from replay_server.demo.program import TIME_LIMIT, Seconds, Seed, Steps

_TRANSFER_TIMEOUT = 30  # seconds, as for any client: time for a shard to restart

TableName = Annotated[str, typer.Argument(metavar="TABLE", help="The table's name.")]
DatasetPath = Annotated[
    Path,
    typer.Argument(metavar="PATH", help="A .npz file, or for episodes a Minari dataset's folder."),
]


@connects()
def info(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
    **connection: Any,
) -> None:
    """Print a running server's tables and queues, and who waits on them."""
    from replay_server.tools.info import print_tables

    with connect(Admin, **connection) as learner:
        print_tables(learner, as_json)


@connects()
def top(
    tables: Annotated[
        list[str] | None, typer.Argument(metavar="[TABLE]...", help="Show only these tables.")
    ] = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="Between updates.")] = 1,
    once: Annotated[
        bool, typer.Option("--once", help="Print one view and exit, as when output is redirected.")
    ] = False,
    **connection: Any,
) -> None:
    """Watch a running server's rates, memory and bottleneck, until Ctrl-C."""
    from replay_server.tools.top.live import watch

    limits.real_number("--interval", interval, 0.05, 3600)
    stop_on_signals()
    watch(connect(Admin, **connection), tables or [], interval, once)


@connects()
def peek(
    table: TableName,
    gif: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a recent episode's frames here.")
    ] = None,
    field: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="For --gif, such as obs['camera'] (the largest picture)."
        ),
    ] = None,
    whole: Annotated[
        bool, typer.Option("--all", help="Read every step, however large the table is.")
    ] = False,
    **connection: Any,
) -> None:
    """Print a table's schema and statistics of its fields. Nothing is drawn or taken."""
    from replay_server.tools.peek.report import describe

    if field is not None and gif is None:
        raise InvalidInputError("--field chooses what --gif saves: give --gif FILE too")
    with connect(Admin, **connection) as learner:
        describe(learner, table, whole, gif, field)


@connects(_TRANSFER_TIMEOUT)
def export(table: TableName, path: DatasetPath, **connection: Any) -> None:
    """Copy a table or a queue to a new .npz file, or episodes to a new Minari dataset."""
    from replay_server.tools.datasets.exporting import export_table
    from replay_server.tools.datasets.progress import with_progress

    stop_on_signals()  # so that SIGTERM, too, clears up
    with connect(Admin, **connection) as learner:
        with_progress(lambda progress: export_table(learner, table, path, progress))


@connects(_TRANSFER_TIMEOUT)
def import_(
    table: TableName,
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH", help="A .npz file, or the folder of a Minari or LeRobot dataset."
        ),
    ],
    evict: Annotated[
        bool, typer.Option("--evict", help="Allow more steps than the table holds: the last stay.")
    ] = False,
    **connection: Any,
) -> None:
    """Add what a .npz file, a Minari dataset or a LeRobot dataset holds to a table."""
    from replay_server.tools.datasets.importing import import_table
    from replay_server.tools.datasets.progress import with_progress

    stop_on_signals()  # so that SIGTERM, too, says how far the import got
    with connect(Actor, **connection) as actor:
        with_progress(lambda progress: import_table(actor, table, path, progress, evict=evict))


@with_options(CREDENTIALS)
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
    **files: Any,
) -> None:
    """Measure how fast a server takes steps and gives transitions."""
    from replay_server.tools.bench.jobs import Plan
    from replay_server.tools.bench.report import benchmark

    limits.real_number("--seconds", seconds, 0)
    plan = Plan(table, obs_bytes, batch_size, seconds, clients)
    benchmark(plan, address, shards, read_credentials(**files))


def demo(
    actors: Annotated[int, typer.Option(min=1, max=64, help="Actor processes to start.")] = 3,
    seed: Seed = None,
    seconds: Seconds = TIME_LIMIT,
    steps: Steps = None,
) -> None:
    """Train Ape-X DQN on CartPole: two shards, actors and a learner, all on this machine."""
    from replay_server.demo import local

    if find_spec("gymnasium") is None:
        raise ReplayError("the demo needs Gymnasium: install the extra, `pip install '.[demo]'`")
    stop_on_signals()
    local.run(actors, secrets.randbelow(10_000) if seed is None else seed, seconds, steps)


COMMANDS: dict[str, Any] = {
    command.__name__.rstrip("_"): command
    for command in (info, top, peek, export, import_, checkpoint, reshard, bench, demo)
}
