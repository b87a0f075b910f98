"""What the demo's command, its actors and its learner share as programs."""

import signal
from collections.abc import Callable
from typing import Annotated

import typer

from replay_client import ReplayError

Seed = Annotated[int | None, typer.Option(min=0, help="Seeds the network, the play and the draws.")]
Seconds = Annotated[int, typer.Option(min=1, help="Stop after this long, solved or not.")]
Steps = Annotated[int | None, typer.Option(min=1, help="Stop after this many learner steps.")]
TIME_LIMIT = 100  # seconds


def run_program(main: Callable[..., None]) -> None:
    """Run `main` with options from the command line. SIGTERM ends it as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(main)
    try:
        app()
    except ReplayError as error:
        raise SystemExit(f"Error: {error}") from None
