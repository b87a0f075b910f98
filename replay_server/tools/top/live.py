"""Keeps the screen of `top` up to date in a terminal, or prints it once."""

import contextlib
import io
import itertools
import logging
import os
import sys

from rich.console import Console
from rich.live import Live

from replay_client import Admin
from replay_common import limits
from replay_common.settings import table_named
from replay_server.tools.top.screen import screen
from replay_server.tools.top.watcher import Watcher

_WIDTH_IN_A_FILE = 200
_SHARDS_IN_A_TERMINAL = 8


def watch(client: Admin, names: list[str], interval: float, once: bool) -> None:
    # The screen says which shards are down, and log lines would break it up.
    logging.getLogger("replay_client").setLevel(logging.ERROR)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every encoding has the bars
    console = Console()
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
