"""`replay-server checkpoint`, and what every command that changes a server needs."""

import contextlib
import datetime
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from replay_client import Admin, InvalidInputError, ReplayError
from replay_client.reading import checkpoint_parts, list_checkpoints
from replay_server.cli.connection import connect, connects
from replay_server.cli.signals import stop_on_signals
from replay_server.tools.terminal import printable, say

ADMIN_TIMEOUT = 30  # seconds, as for any client: time for a shard to restart

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask before destroying data.")]


def confirm(loss: str, yes: bool) -> None:
    """Asks before data is destroyed. `loss` says what will be."""
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise InvalidInputError(f"{loss}, and there is no terminal to ask on: add --yes")
    if not typer.confirm(f"{printable(loss[0].upper() + loss[1:])}. Go on?", err=True):
        raise ReplayError("nothing was changed")


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """Shows on a terminal that the work goes on, and for how long it has."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        bar.add_task(printable(what))
        yield


@connects(ADMIN_TIMEOUT)
def checkpoint(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Without one, they are listed.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove it instead.")] = False,
    yes: Yes = False,
    **connection: Any,
) -> None:
    """Save all of a running server's tables and weights; or list or remove checkpoints."""
    if remove and name is None:
        raise InvalidInputError("--remove needs the checkpoint's name")
    stop_on_signals()  # so that SIGTERM, too, clears up
    with connect(Admin, **connection) as admin:
        if name is None:
            return _print_checkpoints(admin)
        if remove:
            if name in checkpoint_parts(admin):
                confirm(f"this removes the checkpoint {name!r}", yes)
            with working(f"Removing {name!r}"):
                admin.remove_checkpoint(name)
            return say(f"Removed the checkpoint {name!r}")
        with working(f"Saving {name!r}"):
            admin.checkpoint(name)
        say(f"Saved the checkpoint {name!r}")


def _print_checkpoints(admin: Admin) -> None:
    from rich.filesize import decimal

    for each in (found := list_checkpoints(admin)):
        saved = datetime.datetime.fromtimestamp(each.time)
        say(f"{saved:%Y-%m-%d %H:%M:%S}  {decimal(each.bytes):>10}  {each.name}")
    if not found:
        say("There is no checkpoint.")
