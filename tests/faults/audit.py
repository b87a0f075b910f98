"""Reads every stored step, and holds it against what the actors were told is safe."""

import itertools
from dataclasses import dataclass

import numpy as np

from replay_client import Learner
from replay_common.steps import TERMINATED
from tests.faults.workload import (
    ACTOR_SHIFT,
    EPISODE_SHIFT,
    WIDTHS,
    episode_length,
    episode_steps,
    new_reward,
    rows,
    torn,
)
from tests.support.shards import pages


@dataclass
class Audit:
    confirmed: int = 0
    stored: int = 0
    dropped: int = 0  # by the episodic table, which says so: their episode had been cut short
    lost: int = 0
    doubled: int = 0
    torn: int = 0  # or spliced into the wrong episode, wrongly ended, or with a stale reward

    @property
    def passed(self):
        return self.confirmed > 0 and not (self.lost or self.doubled or self.torn)


def audit(addresses, receipts, rewritten=()):
    """`receipts` gives, for each actor's number, how many steps it had confirmed in each table.

    `rewritten` has the ids of those in "steps" whose new rewards were confirmed. With None, any
    step may have its new reward.
    """
    result = Audit()
    with Learner(addresses) as learner:
        dropped = {table: learner.info(table).dropped for table in WIDTHS}
    for table in WIDTHS:
        found = [np.zeros(0, np.int64)]
        for _, page in pages(addresses, table):
            if table == "items":
                ids, damaged = _read_items(page)
            else:
                ids, damaged = _read_steps(page, table, rewritten if table == "steps" else ())
            found.append(ids)
            result.torn += int(damaged.sum())
        stored = np.concatenate(found)
        result.stored += len(stored)
        result.doubled += len(stored) - len(np.unique(stored))
        promised = [_ids(actor, table, counts[table]) for actor, counts in receipts.items()]
        confirmed = np.concatenate(promised)
        missing = len(np.setdiff1d(confirmed, stored))
        result.confirmed += len(confirmed)
        result.dropped += dropped[table]
        result.lost += max(missing - dropped[table], 0)
    return result


def _ids(actor, table, count):
    if table == "items":
        return (actor << ACTOR_SHIFT) + np.arange(count)
    return np.array([step for step, _ in itertools.islice(episode_steps(actor), count)], np.int64)


def _read_items(page):
    [items] = page.columns()
    return items[:, 0].copy(), torn(items, "items")


def _read_steps(page, table, rewritten):
    (obs, actions, rewards), runs = page.columns(), page.steps.runs
    run = np.repeat(np.arange(len(runs)), runs["length"])
    position = np.arange(len(run))
    ids = obs[position + run, 0]
    episode, step = np.divmod(ids % (1 << ACTOR_SHIFT), 1 << EPISODE_SHIFT)
    within = position - (np.cumsum(runs["length"]) - runs["length"])[run]
    terminated = (within == runs["length"][run] - 1) & (runs["ending"][run] == TERMINATED)
    damaged = torn(obs[position + run], table) | (actions != -ids)
    rewritten = ids[rewards != 1] if rewritten is None else rewritten
    damaged |= rewards != np.where(np.isin(ids, rewritten), new_reward(ids), 1)
    damaged |= (obs[position + run + 1] != rows(ids + 1, table)).any(axis=1)
    damaged |= step != runs["start"][run] + within
    damaged |= terminated != (step == episode_length(episode) - 1)
    return ids, damaged
