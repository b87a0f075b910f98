"""Pieces: the compact form in which the runs of open episodes wait.

A piece is a `Steps` of one run, with all its fields side by side in two arrays: one for the
observation and one for the rest. Otherwise each field would cost it a Python object.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from replay_common.arrays import Array, Rows
from replay_common.steps import Steps
from replay_server.core.store.store import Store


def size(piece: Steps) -> int:
    return piece.obs[0].nbytes + piece.rest[0].nbytes


def split(steps: Steps) -> Iterator[Steps]:
    """A piece for each run. They are copies, so that none keeps its whole request alive."""
    assert steps.runs is not None
    all_obs = _side_by_side(steps.obs, steps.count + len(steps.runs))
    all_rest, first = _side_by_side(steps.rest, steps.count), 0
    for number, length in enumerate(steps.runs["length"].tolist()):
        obs = all_obs[first + number : first + number + length + 1].copy()
        rest = all_rest[first : first + length].copy()
        yield Steps(length, [obs], [rest], steps.runs[number : number + 1].copy())
        first += length


def join(pieces: list[Steps], store: Store) -> Steps:
    """One piece from consecutive pieces of one episode."""
    *earlier, last = pieces
    if not earlier:
        return last
    # Each piece ends with the observation that the next begins with, and one of the two goes.
    obs = np.concatenate([*(piece.obs[0][:-1] for piece in earlier), last.obs[0]])
    rest = np.concatenate([piece.rest[0] for piece in pieces])
    if store.chunk_bytes:
        release([Steps(0, [piece.obs[0][-1:]], [rest[:0]]) for piece in earlier], store)
    run = last.runs
    assert run is not None
    run["start"], run["length"] = run["start"] + last.count - len(rest), len(rest)
    return Steps(len(rest), [obs], [rest], run)


def as_steps(pieces: list[Steps], store: Store) -> Steps:
    """The reverse of `split`."""
    whole, like = Steps.concatenate(pieces), [column.cells for column in store.columns]
    obs = _apart(whole.obs[0], like[: store.schema.obs_fields])
    return Steps(whole.count, obs, _apart(whole.rest[0], like[len(obs) :]), whole.runs)


def release(pieces: list[Steps], store: Store) -> None:
    store.release(as_steps(pieces, store))


def _side_by_side(fields: list[Array], height: int) -> Rows:
    rows = [each[:, None].view(np.uint8) if each.ndim == 1 else each for each in fields]
    return np.concatenate([np.empty((height, 0), np.uint8), *rows], axis=1)


def _apart(rows: Rows, like: list[Array]) -> list[Array]:
    edges = itertools.pairwise(itertools.accumulate((each[0].nbytes for each in like), initial=0))
    return [
        rows[:, left:right].view(each.dtype)[:, 0] if each.ndim == 1 else rows[:, left:right]
        for each, (left, right) in zip(like, edges, strict=True)
    ]
