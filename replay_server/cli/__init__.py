"""The `replay-server` command. Each subcommand has a module of its own."""

from importlib.metadata import version
from typing import Annotated

import typer

from replay_client import ReplayError
from replay_server.cli import bench, demo, info, peek, serve, top, transfer
from replay_server.cli.terminal import printable

# Typer's Rich output would read the brackets in help and in users' values as markup.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve.serve)
app.command()(info.info)
app.command()(top.top)
app.command()(peek.peek)
app.command()(transfer.export)
app.command("import")(transfer.import_)
app.command()(bench.bench)
app.command()(demo.demo)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"replay-server {version('replay-server')}")
        raise typer.Exit


@app.callback()
def _top_level(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A sharded experience-replay server for distributed reinforcement learning."""


def main() -> None:
    try:
        app(prog_name="replay-server")
    except ReplayError as error:
        message = "\n".join(printable(line) for line in str(error).split("\n"))
        raise SystemExit(f"Error: {message}") from None
