"""The `replay-server` command. Each subcommand has a module of its own."""

import importlib
import importlib.metadata
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from replay_client import ReplayError
from replay_server.tools.terminal import printable

_COMMANDS = {  # each as module.function
    "serve": "serve.serve",
    "info": "info.info",
    "top": "top.top",
    "peek": "peek.peek",
    "export": "transfer.export",
    "import": "transfer.import_",
    "bench": "bench.bench",
    "demo": "demo.demo",
}


def make_app(commands: Iterable[str] = _COMMANDS) -> typer.Typer:
    # Typer's Rich output would read the brackets in help and in users' values as markup.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_top_level)
    for name in commands:
        module, function = _COMMANDS[name].split(".")
        app.command(name)(getattr(importlib.import_module(f"{__name__}.{module}"), function))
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
    # Importing only the command that was asked for makes it start sooner.
    app = make_app(_COMMANDS.keys() & sys.argv[1:2] or _COMMANDS)
    try:
        app(prog_name="replay-server")
    except ReplayError as error:
        message = "\n".join(printable(line) for line in str(error).split("\n"))
        raise SystemExit(f"Error: {message}") from None
