"""Joins a spool's runs, which pages and other environments have kept apart, into episodes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from replay_common.steps import TRUNCATED
from replay_server.tools.datasets.spool import Spool, Stretch


@dataclass(frozen=True)
class Episode:
    first_step: int  # above 0 if its start was evicted
    ending: int  # 0 if its end was not read
    lengths: list[int]  # of its runs
    step_rows: list[int]  # where each run starts in the spool
    obs_rows: list[int]

    @property
    def steps(self) -> int:
        return sum(self.lengths)

    @property
    def exported_ending(self) -> int:
        return self.ending or TRUNCATED

    def rows(self, of_obs: bool = False) -> list[Stretch]:
        """In a column. Each run ends with the observation that the next begins with."""
        lengths = [*self.lengths[:-1], self.lengths[-1] + of_obs]
        return list(zip(self.obs_rows if of_obs else self.step_rows, lengths, strict=True))


class SpooledEpisodes:
    """Each shard's oldest, then each shard's second oldest, and so on."""

    def __init__(self, spool: Spool) -> None:
        runs = np.concatenate([runs for _, runs in spool.runs])
        shards = np.concatenate([np.full(len(runs), shard) for shard, runs in spool.runs])
        step_rows = np.cumsum(runs["length"]) - runs["length"]

        # The sort is stable, so each episode's runs come together in their order.
        numbers = np.lexsort((runs["episode"], runs["sender"], shards))
        runs, shards = runs[numbers], shards[numbers]
        earlier, later = runs[:-1], runs[1:]
        goes_on = (
            (shards[:-1] == shards[1:])
            & (earlier[["sender", "episode"]] == later[["sender", "episode"]])
            & (earlier["ending"] == 0)
            & (earlier["start"] + earlier["length"] == later["start"])
        )
        firsts = np.flatnonzero(np.append(True, ~goes_on))
        stops = np.append(firsts[1:], len(runs))

        # An episode's rank is its place by age among the episodes of its shard.
        homes = shards[firsts]
        by_age = np.lexsort((numbers[firsts], homes))
        ranks = np.arange(len(firsts)) - np.searchsorted(homes, homes)
        order = by_age[np.argsort(ranks, kind="stable")]

        self._runs, self._firsts, self._stops = runs, firsts[order], stops[order]
        self._step_rows, self._obs_rows = step_rows[numbers], step_rows[numbers] + numbers
        self.without_start = int(np.count_nonzero(runs["start"][firsts]))
        self.without_end = int(np.count_nonzero(runs["ending"][stops - 1] == 0))

    def __len__(self) -> int:
        return len(self._firsts)

    def __iter__(self) -> Iterator[Episode]:
        for span in map(slice, self._firsts, self._stops):
            runs = self._runs[span]
            yield Episode(
                int(runs["start"][0]),
                int(runs["ending"][-1]),
                runs["length"].tolist(),
                self._step_rows[span].tolist(),
                self._obs_rows[span].tolist(),
            )
