"""A small distributed run: actors play CartPole, and a learner works out what its states are worth.

The modules `actor` and `learner` also run as programs, against the server at REPLAY_ADDRESS.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from replay_client import ReplayError
from replay_server import Table

TABLES = (
    Table("uniform", "uniform", 100_000, min_size=1_000),
    Table("prioritized", "prioritized", 100_000, min_size=1_000),
    Table("episodic", "episodic", 100_000, min_size=1_000),
)


@contextlib.contextmanager
def actor_processes(address: str, count: int) -> Iterator[list[int]]:
    """Run actors for the length of the block. After it, the list holds each one's step count."""
    steps_played: list[int] = []
    with contextlib.ExitStack() as stack:
        actors = [stack.enter_context(_start_actor(address)) for _ in range(count)]
        for actor in actors:
            stack.callback(actor.kill)
        for actor in actors:
            assert actor.stdout
            actor.stdout.readline()  # From its first line on, an actor answers SIGTERM.
        yield steps_played
        for actor in actors:
            actor.terminate()
        for actor in actors:
            report, _ = actor.communicate()
            if actor.returncode:
                raise ReplayError(f"an actor ended with status {actor.returncode}")
            steps_played.append(int(report.split()[0]))


def _start_actor(address: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-m", "replay_server.demo.actor"],
        env=os.environ | {"REPLAY_ADDRESS": address},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C is for the parent, which then ends the actors.
    )
