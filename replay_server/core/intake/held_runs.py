"""The compact form in which the runs of open episodes wait.

A held run is a `Steps` of one run, with all its fields side by side in two arrays: one for the
observation and one for the rest. Otherwise each field would cost it a Python object. It has no
priorities, so `WholeEpisodes` does not go with a selector that needs them.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from replay_common.arrays import Array, Rows
from replay_common.steps import Steps
from replay_server.core.store.store import Store


def size(run: Steps) -> int:
    return run.obs[0].nbytes + run.rest[0].nbytes


def split(steps: Steps) -> Iterator[Steps]:
    """Each run by itself. They are copies, so that none keeps its whole request alive."""
    assert steps.runs is not None
    all_obs = _side_by_side(steps.obs, steps.count + len(steps.runs))
    all_rest, first = _side_by_side(steps.rest, steps.count), 0
    for number, length in enumerate(steps.runs["length"].tolist()):
        obs = all_obs[first + number : first + number + length + 1].copy()
        rest = all_rest[first : first + length].copy()
        yield Steps(length, [obs], [rest], steps.runs[number : number + 1].copy())
        first += length


def join(runs: list[Steps], store: Store) -> Steps:
    """One run from consecutive runs of one episode."""
    *earlier, last = runs
    if not earlier:
        return last
    # Each run ends with the observation that the next begins with, and one of the two goes.
    obs = np.concatenate([*(run.obs[0][:-1] for run in earlier), last.obs[0]])
    rest = np.concatenate([run.rest[0] for run in runs])
    if store.chunk_bytes:
        release([Steps(0, [run.obs[0][-1:]], [rest[:0]]) for run in earlier], store)
    joined = last.runs
    assert joined is not None
    joined["start"], joined["length"] = joined["start"] + last.count - len(rest), len(rest)
    return Steps(len(rest), [obs], [rest], joined)


def as_steps(runs: list[Steps], store: Store) -> Steps:
    """The reverse of `split`."""
    whole, like = Steps.concatenate(runs), [column.cells for column in store.columns]
    obs = _apart(whole.obs[0], like[: store.schema.obs_fields])
    return Steps(whole.count, obs, _apart(whole.rest[0], like[len(obs) :]), whole.runs)


def release(runs: list[Steps], store: Store) -> None:
    store.release(as_steps(runs, store))


def _side_by_side(fields: list[Array], height: int) -> Rows:
    rows = [each[:, None].view(np.uint8) if each.ndim == 1 else each for each in fields]
    return np.concatenate([np.empty((height, 0), np.uint8), *rows], axis=1)


def _apart(rows: Rows, like: list[Array]) -> list[Array]:
    edges = itertools.pairwise(itertools.accumulate((each[0].nbytes for each in like), initial=0))
    return [
        rows[:, left:right].view(each.dtype)[:, 0] if each.ndim == 1 else rows[:, left:right]
        for each, (left, right) in zip(like, edges, strict=True)
    ]
