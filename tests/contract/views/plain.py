"""Episodes of plain numbers, and hindsight that fits them."""

import numpy as np

from replay_client import Hindsight, Transitions
from tests.support import episode


def with_goals(first, steps, **options):
    """Observation n achieves the goal n, and desires -1."""
    plain = episode(first, steps, **options)
    goals = {"achieved_goal": plain["obs"], "desired_goal": np.full(steps + 1, -1)}
    return plain | {"obs": goals}


def is_reached(achieved, desired, extras):
    return achieved == desired


def hindsight(reward=is_reached, **options):
    return Transitions(hindsight=Hindsight(reward, **options))


def insert(actor, table, *episodes):
    for each in episodes:
        actor.insert_episode(table, each)
    actor.flush()
