"""`replay-server export` and `replay-server import`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress, TaskID

from replay_client import Actor, ReplayError
from replay_server.cli.connecting import DEFAULT_ADDRESS, Address, Timeout, connect
from replay_server.cli.options import TlsCa, TlsCert, TlsKey, TokenFile
from replay_server.cli.settings import make_tls, read_token
from replay_server.cli.signals import stop_on_signals
from replay_server.tools.datasets.exporting import export_table
from replay_server.tools.datasets.importing import import_table
from replay_server.tools.terminal import printable

_TIMEOUT = 30  # seconds, as for any client: time for a shard to restart

TableName = Annotated[str, typer.Argument(metavar="TABLE", help="The table's name.")]
DatasetPath = Annotated[
    Path,
    typer.Argument(
        metavar="PATH", help="A Minari dataset's folder for episodes, or a .npz file for items."
    ),
]


def export(
    table: TableName,
    path: DatasetPath,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = _TIMEOUT,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Copy a table to a new Minari dataset (episodes) or .npz file (plain items)."""
    with connect(address, timeout, token_file, tls_ca, tls_cert, tls_key) as learner:
        _run(lambda progress: export_table(learner, table, path, progress))


def import_(
    table: TableName,
    path: DatasetPath,
    evict: Annotated[
        bool, typer.Option("--evict", help="Allow more steps than the table holds: the last stay.")
    ] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = _TIMEOUT,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Add a Minari dataset's episodes, or a .npz file's items, to a table."""
    token, tls = read_token(token_file), make_tls(tls_ca, tls_cert, tls_key)
    with Actor(address, token=token, tls=tls, connect_timeout=timeout) as actor:
        _run(lambda progress: import_table(actor, table, path, progress, evict=evict))


class _Stoppable(Progress):
    """One Ctrl-C in five lands in a destructor of h5py's, where Python would drop it."""

    interrupted = False

    def note_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            self.interrupted = True
        else:
            sys.__unraisablehook__(unraisable)

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        super().advance(task_id, advance)


def _run(transfer: Callable[[Progress], list[str]]) -> None:
    stop_on_signals()  # so that SIGTERM, too, clears up and says how far it got
    try:
        with _Stoppable(console=Console(stderr=True)) as progress:
            sys.unraisablehook = progress.note_unraisable
            lines = transfer(progress)
    except ModuleNotFoundError as error:  # it names the extra
        raise ReplayError(str(error)) from None
    for line in lines:
        typer.echo(printable(line))
