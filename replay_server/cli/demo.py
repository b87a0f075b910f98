"""`replay-server demo`."""

import secrets
from importlib.util import find_spec
from typing import Annotated

import typer

from replay_client import ReplayError
from replay_server.cli.signals import stop_on_signals
from replay_server.demo import ENVIRONMENT, local
from replay_server.demo.program import TIME_LIMIT, Seconds, Seed, Steps


def demo(
    actors: Annotated[int, typer.Option(min=1, max=64, help="Actor processes to start.")] = 3,
    seed: Seed = None,
    seconds: Seconds = TIME_LIMIT,
    steps: Steps = None,
) -> None:
    """Train Ape-X DQN on CartPole: two shards, actors and a learner, all on this machine."""
    if find_spec("gymnasium") is None:
        raise ReplayError("the demo needs Gymnasium: install the extra, `pip install '.[demo]'`")
    seed = secrets.randbelow(10_000) if seed is None else seed
    stop_on_signals()
    typer.echo(f"Ape-X DQN on {ENVIRONMENT}. Actor processes: {actors}. Seed: {seed}.")
    local.run(actors, seed, seconds, steps)
