"""`replay-server serve`."""

import contextlib
import inspect
import os
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from replay_server.cli.options import option
from replay_server.cli.serve_settings import SETTINGS, parse_tables, server_arguments
from replay_server.cli.signals import stop_on_signals
from replay_server.server import Server
from replay_server.tools.terminal import printable


def serve(
    config: Annotated[Path | None, option("config", "FILE", "A TOML file of settings.")] = None,
    table: Annotated[
        list[str] | None,
        option(
            "tables",
            "NAME:KIND:CAPACITY",
            "A table; repeat for more. KIND is uniform, prioritized or episodic. "
            "With no table, one of each kind is served, named after it.",
        ),
    ] = None,
    **flags: Any,
) -> None:
    """Serve tables until SIGTERM, SIGHUP or Ctrl-C.

    Flags beat variables, which beat the config file.
    """
    arguments = server_arguments(config, flags | {"tables": parse_tables(table or ())})
    stop_on_signals()
    with contextlib.suppress(KeyboardInterrupt), Server(**arguments) as server:
        names = ", ".join(table.name for table in arguments["tables"])
        typer.echo(printable(f"Serving {names} at {','.join(server.addresses)}"))
        server.wait()
    with contextlib.suppress(OSError):  # the terminal may have closed
        os.write(sys.stdout.fileno(), b"Stopped\n")  # unbuffered, or the exit would try again


def _flag(name: str, hint: Any) -> inspect.Parameter:
    kind, about = get_args(hint)
    parsed_as = next((each for each in (bool, int) if each in (kind, *get_args(kind))), str)
    flag = Annotated[parsed_as | None, option(name, about.metavar, about.help)]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)


# Typer makes its options from the signature, so spell `**flags` out there.
*_named, _ = inspect.signature(serve).parameters.values()
serve.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*_named, *(_flag(name, hint) for name, hint in SETTINGS.items())]
)
