"""Batches whose rows come from several tables. Shards know nothing of this."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from replay_client.drawing.asking import together
from replay_client.drawing.assemble import Mix, Round, Unfinished, assemble
from replay_client.drawing.renumbering import renumberings
from replay_client.drawing.sampler import Sampler, wait_until_ready
from replay_client.session.deadline import Deadline
from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import InvalidInputError

_DIGITS = 6  # to which numbers of rows are rounded first, so that 0.1 + 0.2 of 10 rows is 3

_Counts = tuple[int, ...]  # of each table's rows in one batch


def checked_shares(given: Mapping[str, float]) -> dict[str, float]:
    """They add up to 1, and none is 0."""
    shares = {
        name: limits.real_number(f"the share of table {name!r}", share, 0)
        for name, share in given.items()
    }
    if not 0 < (total := sum(shares.values())) < math.inf:
        raise InvalidInputError(
            f"a mixture needs finite shares, and one above 0, as in "
            f"{{'demos': 0.5, 'online': 0.5}}; got {repr(dict(given))[:200]}"
        )
    return {name: share / total for name, share in shares.items() if share}


class Mixture:
    """Draws as a `Sampler` does. A table's number is its place among the shares."""

    def __init__(
        self, shares: dict[str, float], batch_size: int, sampler: Callable[[str, int], Sampler]
    ) -> None:
        """`sampler` makes one for a table, and for the most rows that it may have to give."""
        self._names, self._shares = tuple(shares), tuple(shares.values())
        self._edges, most = _edges(self._shares, batch_size)
        self._samplers = list(map(sampler, shares, most))
        self.links = [each.link for each in self._samplers]
        self._has_ratio = any(link.spec.ratio for link in self.links)

    def round_size(self, most: int) -> int:
        """How many batches are worth asking for at once. A ratio must admit each by itself."""
        return 1 if self._has_ratio else min(each.round_size(most) for each in self._samplers)

    def draw(self, batches: int, deadline: Deadline) -> list[Unfinished]:
        # Wait and refuse first, so that no table counts draws that the learner never gets.
        if self._has_ratio or not all(link.has_been_ready for link in self.links):
            wait_until_ready(self._samplers, deadline)
        choices = tuple(each.choice(deadline) for each in self._samplers)
        renumbering = renumberings(self._names, choices)

        counts = self._counts(batches)
        totals = {n: sum(each) for n, each in enumerate(zip(*counts, strict=True)) if any(each)}
        rounds = together(*(self._samplers[n].fetch(totals[n], 1, deadline) for n in totals))
        parts, picks, start = [], [], 0
        for (number, count), fetched in zip(totals.items(), rounds, strict=True):
            if fetched.choice != choices[number]:  # the table was restarted with other fields
                return self.draw(batches, deadline)
            for part in fetched.parts:
                part.probabilities = part.probabilities * self._shares[number]
                parts.append(renumbering[number].apply(part))
            picks.append(start + (np.arange(count) if fetched.order is None else fetched.order))
            start += count
        mix, places = _layout(self._names, counts)
        mixed = Round(parts, np.concatenate(picks).take(places), choices[0], batches)
        return assemble(mixed, self._samplers[0].complete, mix)

    def _counts(self, batches: int) -> tuple[_Counts, ...]:
        """For each batch. One random shift of all the edges rounds each share fairly."""
        shifts = self.links[0].rng.random(batches).tolist()
        pairs = list(itertools.pairwise(self._edges))
        return tuple(tuple(int(b + shift) - int(a + shift) for a, b in pairs) for shift in shifts)


@functools.lru_cache(maxsize=64)
def _edges(shares: tuple[float, ...], batch_size: int) -> tuple[list[float], list[int]]:
    """Table n has the rows from edge n to edge n + 1, which need not be whole numbers.

    Also the most rows that each table may get.
    """
    edges = (np.cumsum([0, *shares]) * batch_size).round(_DIGITS)
    return edges.tolist(), np.ceil(np.diff(edges).round(_DIGITS)).clip(1).astype(int).tolist()


@functools.lru_cache(maxsize=16)
def _layout(names: tuple[str, ...], counts: tuple[_Counts, ...]) -> tuple[Mix, Array]:
    """Each row's table, and its place among the tables' draws end to end."""
    sources = np.stack(list(map(_spread, counts)))
    places = np.empty(sources.size, np.int64)
    places[np.argsort(sources.reshape(-1), kind="stable")] = np.arange(sources.size)
    return Mix(np.array(names), sources), places


@functools.lru_cache(maxsize=64)
def _spread(counts: _Counts) -> Array:
    """The number of each row's table. Each table's rows lie at even distances over the batch."""
    places = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    tables = np.repeat(np.arange(len(counts), dtype=np.uint16), counts)
    return tables[np.argsort(places, kind="stable")]
