"""`replay-server demo`."""

import os
from importlib.util import find_spec
from typing import Annotated

import typer

from replay_client import Learner, ReplayError
from replay_server import Server
from replay_server.cli.info import print_tables
from replay_server.cli.signals import stop_on_signals
from replay_server.demo import TABLES, actor_processes
from replay_server.demo.learner import learn


def demo(
    actors: Annotated[int, typer.Option(min=1, help="Actor processes to start.")] = 3,
    seconds: Annotated[int, typer.Option(min=1, help="How long the learner runs.")] = 10,
) -> None:
    """Run two shards, actors on CartPole and a learner, all on this machine."""
    if find_spec("gymnasium") is None:
        raise ReplayError("the demo needs Gymnasium: install the extra, `pip install '.[demo]'`")
    # Variables that are set for a real server would point the demo's clients away from its own.
    for variable in [name for name in os.environ if name.startswith("REPLAY_")]:
        del os.environ[variable]

    stop_on_signals()
    with Server(TABLES, shards=2) as server, Learner(server.address) as learner:
        typer.echo(f"Two shards serve at {','.join(server.addresses)}.")
        typer.echo(f"Actor processes playing CartPole-v1 at random: {actors}.\n")
        with actor_processes(server.address, actors) as steps_played:
            learn(learner, seconds)
        typer.echo(f"\nThe actors wrote {sum(steps_played):,} steps to each table.\n")
        print_tables([learner.info(table.name) for table in TABLES])
