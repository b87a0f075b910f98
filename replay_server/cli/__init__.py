"""The `replay-server` command."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from replay_client import ReplayError
from replay_server.cli.commands import COMMANDS
from replay_server.tools.terminal import printable


def make_app(with_serve: bool = True) -> typer.Typer:
    # Typer's Rich output would read the brackets in help and in users' values as markup.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_top_level)
    if with_serve:
        from replay_server.cli.serve import serve
        from replay_server.cli.table import TABLE_COMMANDS

        app.command()(serve)
        table = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
        for each in TABLE_COMMANDS:
            table.command()(each)
        app.add_typer(
            table, name="table", help="Create, alter, clear or drop a running server's table."
        )
    for name, command in COMMANDS.items():
        app.command(name)(command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"replay-server {importlib.metadata.version('replay-server')}")
        raise typer.Exit


def _top_level(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A sharded experience-replay server for distributed reinforcement learning."""


def main() -> None:
    # `serve` and `table` import the server, which the other commands start sooner without.
    app = make_app(with_serve=COMMANDS.keys().isdisjoint(sys.argv[1:2]))
    try:
        app(prog_name="replay-server")
    except ReplayError as error:
        message = "\n".join(printable(line) for line in str(error).split("\n"))
        raise SystemExit(f"Error: {message}") from None
