"""`replay-server top`."""

import contextlib
import io
import itertools
import logging
import os
import sys
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live

from replay_common import limits
from replay_common.settings import table_named
from replay_server.cli.connecting import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Address, Timeout, connect
from replay_server.cli.options import TlsCa, TlsCert, TlsKey, TokenFile
from replay_server.cli.signals import stop_on_signals
from replay_server.tools.top.screen import screen
from replay_server.tools.top.watcher import Watcher

_WIDTH_IN_A_FILE = 200
_SHARDS_IN_A_TERMINAL = 8


def top(
    tables: Annotated[
        list[str] | None, typer.Argument(metavar="[TABLE]...", help="Show only these tables.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="Between updates.")] = 1,
    once: Annotated[
        bool, typer.Option("--once", help="Print one view and exit, as when output is redirected.")
    ] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    token_file: TokenFile = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Watch a running server's rates, memory and bottleneck, until Ctrl-C."""
    limits.real_number("--interval", interval, 0.05, 3600)
    # The view says who is down, and log lines would break it up.
    logging.getLogger("replay_client").setLevel(logging.ERROR)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every encoding has the bars
    client = connect(address, timeout, token_file, tls_ca, tls_cert, tls_key)
    console, names = Console(), tables or []
    stop_on_signals()
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(Watcher(client)) as watcher:
        first = watcher.poll()
        for name in names:
            table_named(name, first.tables)
        if console.is_interactive and not once:
            with Live(console=console, screen=True, auto_refresh=False) as live:
                for reading in itertools.chain([first], watcher.readings(interval)):
                    view = screen(reading, names, console.width, _SHARDS_IN_A_TERMINAL)
                    live.update(view, refresh=True)
        else:
            if not console.is_terminal:
                console.width = _WIDTH_IN_A_FILE
            reading = next(watcher.readings(interval))
            console.print(screen(reading, names, console.width, limits.MAX_SHARDS))
