"""All that a cluster holds, in a form that does not depend on its shards or keys."""

import collections

import numpy as np
from rich.progress import Progress

from replay_client import Learner
from replay_client.reading import read_groups, read_pages
from replay_common.steps import TRUNCATED, names_of
from replay_server.resharding import copy
from tests.server.queue.rows import described

COUNTERS = "size", "inserted", "sampled", "evicted", "stale_updates", "dropped", "deleted"


def reshard(data_dir, new_dir, shards):
    return copy.reshard(data_dir, new_dir, shards, Progress(disable=True))


def files_in(folder):
    """Every name, with a file's bytes and time of change."""
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_ctime_ns)
        for path in folder.rglob("*")
    }


def contents(address):
    with Learner(address) as learner:
        return {name: _table(learner, name) for name in learner.tables()}


def _table(learner, name):
    info = learner.info(name)
    found = {counter: getattr(info, counter) for counter in (*COUNTERS, "episodes", "kind")}
    if info.stages:
        groups = [
            (stage, *group[1:])  # without its key
            for stage, page in read_groups(learner, name)
            for group in described(page)
        ]
        return found | {"groups": groups, "ended": info.ended, "finished": info.finished}
    held = collections.Counter()
    for shard in info.shards:
        held.update(_items_or_episodes(read_pages(learner, name, shard.index)))
    return found | {"held": held}


def _items_or_episodes(pages):
    """An episode is its steps, of which each has both observations. An open one is truncated."""
    episodes = {}
    for page in pages:
        steps = page.steps
        priorities = np.nan_to_num(steps.priorities_or_nan()).tolist()
        rest = list(zip(priorities, *map(_hashed, steps.rest), strict=True))
        if steps.runs is None:
            yield from rest
            continue
        obs, first = list(zip(*map(_hashed, steps.obs), strict=True)), 0
        for number, (name, run) in enumerate(zip(names_of(steps.runs), steps.runs, strict=True)):
            held = episodes.pop((name, run["start"]), [])
            held += [
                (run["start"] + n - first, obs[n + number], rest[n], obs[n + number + 1])
                for n in range(first, first + run["length"])
            ]
            first += run["length"]
            if run["ending"]:
                yield (*held, run["ending"])
            else:
                episodes[name, run["start"] + run["length"]] = held
    yield from ((*held, TRUNCATED) for held in episodes.values())


def _hashed(rows):
    return [hash(row[0] if rows.dtype == object else row.tobytes()) for row in rows]
