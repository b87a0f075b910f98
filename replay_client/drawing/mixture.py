"""Batches whose rows come from several tables. Shards know nothing of this."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from replay_client.drawing.assemble import Mix, Round, Unfinished, assemble
from replay_client.drawing.sampler import Sampler
from replay_client.session.deadline import Deadline
from replay_common import limits
from replay_common.arrays import Array
from replay_common.drawn import Drawn
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.views.choice import Choice

_DIGITS = 6  # to which counts are rounded first, so that 0.1 + 0.2 of 10 rows is 3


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
    def __init__(
        self, shares: dict[str, float], batch_size: int, sampler: Callable[[str, int], Sampler]
    ) -> None:
        """`sampler` makes one for a table, and for the most rows that it may have to give."""
        self._names, self._shares = np.array(list(shares)), list(shares.values())
        self._edges = (np.cumsum([0, *self._shares]) * batch_size).round(_DIGITS)
        most = np.diff(self._edges).round(_DIGITS).tolist()
        self._samplers = [
            sampler(n, max(math.ceil(rows), 1)) for n, rows in zip(shares, most, strict=True)
        ]
        self.links = [each.link for each in self._samplers]

    def round_size(self, most: int) -> int:
        """How many batches are worth asking for at once. A ratio must admit each by itself."""
        if any(link.spec.ratio for link in self.links):
            return 1
        return min(each.round_size(most) for each in self._samplers)

    def draw(self, batches: int, deadline: Deadline) -> list[Unfinished]:
        # No table's draws may be counted, or grow stale, while another's must wait.
        for each in self._samplers[1:]:
            if each.link.spec.ratio or not each.link.drawn_schema:
                each.wait_until_ready(deadline)
        # One shift for all the edges gives each table its share rounded up or down, fairly.
        counts = np.diff((self._edges + self.links[0].rng.random((batches, 1))).astype(np.int64))
        totals = counts.sum(axis=0).tolist()
        rounds = {
            number: each.fetch(total, 1, deadline)
            for number, (each, total) in enumerate(zip(self._samplers, totals, strict=True))
            if total
        }
        sources = np.stack([_spread(*each) for each in counts.tolist()])
        mix = Mix(self._names, sources)
        return assemble(self._joined(rounds, totals, sources), self._samplers[0].complete, mix)

    def _joined(self, rounds: dict[int, Round], totals: list[int], sources: Array) -> Round:
        choices = tuple((str(self._names[n]), each.choice) for n, each in rounds.items())
        choice, parts, picks, start = choices[0][1], [], [], 0
        for (number, each), labels in zip(rounds.items(), _translations(choices), strict=True):
            parts += [_translated(p, labels, choice, self._shares[number]) for p in each.parts]
            picks.append(start + (np.arange(totals[number]) if each.order is None else each.order))
            start += totals[number]
        order = np.empty(start, np.int64)
        order[np.argsort(sources.reshape(-1), kind="stable")] = np.concatenate(picks)
        return Round(parts, order, choice, len(sources))


@functools.lru_cache(maxsize=256)
def _spread(*counts: int) -> Array:
    """The number of each row's table, such that every slice has about the mix of the whole."""
    places = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    tables = np.repeat(np.arange(len(counts), dtype=np.uint16), counts)
    return tables[np.argsort(places, kind="stable")]


def _translated(part: Drawn, numbers: dict[int, int], choice: Choice, share: float) -> Drawn:
    """As if it came from a table with the schema of `choice`."""
    outputs = {
        (name, None if number is None else numbers[number]): rows
        for (name, number), rows in part.outputs.items()
        if number is None or number in numbers
    }
    chunks = {numbers[number]: each for number, each in part.chunks.items() if number in numbers}
    return Drawn(choice.schema, outputs, chunks, part.keys, part.probabilities * share)


@functools.lru_cache(maxsize=64)
def _translations(choices: tuple[tuple[str, Choice], ...]) -> list[dict[int, int]]:
    """For each table, the number that each of its fields has in the first, if all agree on it."""
    (first, leader), *others = choices
    for name, choice in others:
        if choice.view != leader.view:
            raise InvalidInputError(
                f"table {first!r} would be drawn as {leader.view} and table {name!r} as "
                f"{choice.view}: a mixture needs one view for all, or plain items in all"
            )
        ours, theirs = _drawn_fields(leader), _drawn_fields(choice)
        for path in ours | theirs:
            if path not in ours or path not in theirs or not ours[path].is_like(theirs[path]):
                raise InvalidInputError(
                    f"the tables of a mixture must agree on the fields that are drawn, but "
                    f"{first!r} has {ours.get(path, f'no {path}')} and {name!r} has "
                    f"{theirs.get(path, f'no {path}')}: choose others with fields="
                )
    numbers = [{f.path: n for n, f in enumerate(each.schema.fields)} for _, each in choices]
    pairs = list(zip(numbers, (choice.schema.fields for _, choice in choices), strict=True))
    shared = [
        field.path
        for field in leader.schema.fields
        if all(
            field.path in each and field.is_like(fields[each[field.path]]) for each, fields in pairs
        )
    ]
    return [{each[path]: numbers[0][path] for path in shared} for each in numbers]


def _drawn_fields(choice: Choice) -> dict[str, Field]:
    fields = choice.schema.fields
    numbers = (number for labels in choice.leaves.values() for _, number in labels)
    return {fields[n].path: fields[n] for n in numbers if n is not None}
