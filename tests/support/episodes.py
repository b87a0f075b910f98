"""Episodes whose every value can be told from its observation."""

import numpy as np

KINDS = ("uniform", "prioritized", "episodic")


def episode(first, steps, *, terminated=True):
    """An episode that sees first, first + 1, ...; acting on n is action -n and pays n / 2."""
    obs = np.arange(first, first + steps + 1)
    is_last = np.arange(steps) == steps - 1
    return {
        "obs": obs,
        "action": -obs[:-1],
        "reward": (obs[:-1] / 2).astype(np.float32),
        "terminated": is_last & terminated,
        "truncated": is_last & (not terminated),
    }


def write_episode(writer, first, steps, *, ending="terminated", priority=None):
    """Write the same as `episode` step by step. An `ending` of None leaves it open."""
    writer.reset(first)
    for obs in range(first, first + steps):
        flag = ending if obs == first + steps - 1 else None
        writer.step(
            -obs, obs + 1, obs / 2, flag == "terminated", flag == "truncated", priority=priority
        )
