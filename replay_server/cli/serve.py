"""`replay-server serve`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

from replay_common.kinds import TRAITS
from replay_server.cli.options import option, with_options
from replay_server.cli.serve_settings import (
    DEFAULT_TABLES,
    SETTINGS,
    parse_tables,
    server_arguments,
)
from replay_server.cli.signals import stop_on_signals
from replay_server.server import Server
from replay_server.tools.terminal import say


def _flag(name: str, hint: Any) -> Any:
    """A setting as Typer's option. Anything but a bool or an int stays text."""
    setting_type, flag = get_args(hint)
    types = (setting_type, *get_args(setting_type))
    parsed_as = next((each for each in (bool, int) if each in types), str)
    return Annotated[parsed_as | None, option(name, flag.metavar, flag.help)]


@with_options({name: _flag(name, hint) for name, hint in SETTINGS.items()})
def serve(
    config: Annotated[Path | None, option("config", "FILE", "A TOML file of settings.")] = None,
    table: Annotated[
        list[str] | None,
        option(
            "tables",
            "NAME:KIND:CAPACITY",
            f"A table; repeat for more. KIND is one of {', '.join(TRAITS)}. "
            "A queue's stages, max_started, lease and order go in the config file. "
            f"With no table, these kinds are served, by those names: {', '.join(DEFAULT_TABLES)}.",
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
        say(f"Serving {names} at {','.join(server.addresses)}")
        server.wait()
    with contextlib.suppress(OSError):  # the terminal may have closed
        os.write(sys.stdout.fileno(), b"Stopped\n")  # unbuffered, or the exit would try again
