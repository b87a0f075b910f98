"""A table's pages as plain transitions, in the order in which they were stored."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from replay_client.reading import Page
from replay_common.arrays import Array, Rows
from replay_common.limits import MIB
from replay_common.steps import Name, Steps, names_of

# A block is about as large as a writer's request, so that it compresses about as well.
_ENOUGH_BYTES, _ENOUGH_STEPS = 3 * MIB, 16_384


class TransitionRows(NamedTuple):
    """Consecutive transitions. Every array has a row for each."""

    ages: Array  # 1 for the table's newest transition
    episodes: Array  # numbered from 0, by their first appearance in any block
    endings: Array
    obs: list[Rows]
    next_obs: list[Rows]
    rest: list[Rows]


def blocks_of(pages: Iterable[Page]) -> Iterator[TransitionRows]:
    open_episodes: dict[Name, int] = {}  # the numbers of open episodes
    unused = itertools.count()
    for group in _grouped(pages):
        steps = Steps.concatenate([page.steps for page in group])
        assert steps.runs is not None
        numbers = []
        for name, ending in zip(names_of(steps.runs), steps.runs["ending"].tolist(), strict=True):
            number = open_episodes.pop(name) if name in open_episodes else next(unused)
            numbers.append(number)
            if not ending:
                open_episodes[name] = number
        ages = np.concatenate([page.end - page.positions() for page in group])
        order, lengths = np.argsort(-ages), steps.runs["length"]
        endings = np.zeros(steps.count, np.uint8)
        endings[np.cumsum(lengths) - 1] = steps.runs["ending"]
        runs = np.repeat(np.arange(len(lengths)), lengths)[order]
        seen = order + runs  # each run has one observation more than steps
        yield TransitionRows(
            ages[order],
            np.array(numbers, np.int64)[runs],
            endings[order],
            [rows[seen] for rows in steps.obs],
            [rows[seen + 1] for rows in steps.obs],
            [rows[order] for rows in steps.rest],
        )


def _grouped(pages: Iterable[Page]) -> Iterator[list[Page]]:
    group, count, size = [], 0, 0
    for page in pages:
        group.append(page)
        count, size = count + page.steps.count, size + page.nbytes
        if count >= _ENOUGH_STEPS or size >= _ENOUGH_BYTES:
            yield group
            group, count, size = [], 0, 0
    if group:
        yield group
