"""Finds a recent episode, and collects one field of its observations."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from replay_client import Admin, ReplayError, ShardInfo
from replay_client.reading import Page
from replay_common.arrays import Array
from replay_common.limits import MIB
from replay_server.tools.peek.pages import pages_backwards

MAX_FRAMES = 2000
_MAX_FRAME_BYTES = 256 * MIB
# Many environments write side by side, so one episode's steps can lie far apart.
_SEARCH_BYTES = 256 * MIB
_COLLECT_BYTES = 1024 * MIB
_LEAST_PAGE_COST = 2 * MIB  # however small its steps, a page takes about as long as a full one


@dataclass(frozen=True)
class Clip:
    """The observations from step `start` of an episode on, as far as it has gone."""

    observations: Array
    start: int
    finished: bool


def recent_clip(client: Admin, table: str, shard: ShardInfo, field: int) -> Clip:
    """Of the last episode to finish on this shard or, if none did lately, of one that goes on."""
    pages = pages_backwards(client, table, shard)
    last, stop = _last_run(_within(pages, _SEARCH_BYTES), table)
    # Observations `start` to `end` of the episode are collected, going back from its newest.
    start = end = int(last["start"] + last["length"]) + 1
    pieces: list[Array] = []
    for page in _within(pages_backwards(client, table, shard, stop), _COLLECT_BYTES):
        runs, column = page.steps.runs, page.steps.columns[field]
        assert runs is not None
        first_rows = page.steps.first_rows(field)
        same = (runs["sender"] == last["sender"]) & (runs["episode"] == last["episode"])
        for run, row in zip(runs[same][::-1], first_rows[same][::-1], strict=True):
            if run["start"] < start <= run["start"] + run["length"] + 1:
                pieces.append(column[row : row + start - run["start"]].copy())
                start = int(run["start"])
        picture = page.schema.fields[field]
        most = min(max(_MAX_FRAME_BYTES // picture.row_bytes, 1), MAX_FRAMES)
        if start == 0 or end - start >= most:
            break
    if not pieces:
        raise _gone(table)
    rows = np.concatenate(pieces[::-1])[-most:]
    observations = picture.decode(rows, (len(rows),))
    return Clip(observations, end - len(observations), finished=bool(last["ending"]))


def _last_run(pages: Iterable[Page], table: str) -> tuple[np.void, int]:
    """The newest run that ends an episode, or else the newest, and where its page stops."""
    unfinished = None
    for page in pages:
        runs, stop = page.steps.runs, page.stop
        assert runs is not None
        last_steps = np.cumsum(runs["length"]) - 1
        runs = runs[np.argsort(page.positions()[last_steps])]
        if len(finished := runs[runs["ending"] != 0]):
            return finished[-1], stop
        unfinished = unfinished or (runs[-1], stop)
    if unfinished is None:
        raise _gone(table)
    return unfinished


def _within(pages: Iterable[Page], budget: int) -> Iterator[Page]:
    for page in pages:
        yield page
        if (budget := budget - max(page.nbytes, _LEAST_PAGE_COST)) <= 0:
            return


def _gone(table: str) -> ReplayError:
    return ReplayError(f"table {table!r} evicted the episode before it could be read: try again")
