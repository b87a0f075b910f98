"""Draws from many shards as if from one table."""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replay_client.drawing.asking import Asking, alone, together
from replay_client.drawing.assemble import Complete, Round, Unfinished, assemble
from replay_client.drawing.sample_link import Responses, SampleLink
from replay_client.session.deadline import MOST_NAMED, Deadline
from replay_common import limits
from replay_common.arrays import Array
from replay_common.drawn import Drawn
from replay_common.draws import Shortfall, check_draw, resolve_view, shortfall
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.schema import Schema
from replay_common.views.choice import Choice, Paths, choose
from replay_common.views.view import View
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.draws import write_draw

_ROUND_BYTES = 4 * limits.MIB  # more batches in one round than fit in this gain nothing
_KEY_AND_PROBABILITY = 16  # bytes for each draw
# A filling table changes all the time, so a wait for data sleeps between its looks: for this share
# of the time that it has waited, and for at most so many seconds.
_SLEEP_SHARE, _LONGEST_SLEEP = 0.02, 0.02

Statuses = dict[int, pb.Status]


class Look(NamedTuple):
    """What the shards last said of a table."""

    link: SampleLink
    statuses: Statuses
    shortfall: Shortfall | None


@dataclass
class Sampler:
    """One kind of batch from one table.

    Each draw picks a shard with a chance that is its share of the mass, so a draw's probability
    is that share times its chance within the shard, even if the masses have changed since.
    """

    link: SampleLink
    batch_size: int
    view: View | None
    distinct: bool
    fields: Paths
    newest: int  # 0 for all

    def __post_init__(self) -> None:
        self.links, self._cluster = [self.link], self.link.cluster
        asked = self.view, self.batch_size, self.distinct, self.newest
        try:
            check_draw(self.link.spec, *asked)
        except InvalidInputError:  # perhaps by settings that were altered a moment ago
            check_draw(
                self._cluster.table(self.link.table, self.link.session.deadline(), True), *asked
            )
        self.complete: Complete | None = None
        if self.view is not None:
            self.view, completion = self.view.split()
            self.complete = completion and functools.partial(completion, rng=self.link.rng)
        self._statuses: Statuses = {}  # from the latest responses
        self._draw_bytes: int | None = None  # by the last round, if batches have one shape

    def draw(self, most: int, deadline: Deadline) -> list[Unfinished]:
        """From 1 to `most` batches. `most` must come from `round_size`."""
        return assemble(alone(self.fetch(self.batch_size, most, deadline)), self.complete)

    def fetch(self, size: int, most: int, deadline: Deadline) -> Asking[Round]:
        """From 1 to `most` times `size` draws.

        The first call asks the shards for their masses. Later calls use those of the last answers.
        """
        one_shard = len(self._cluster.shards) == 1
        # A ratio must be judged on fresh counts, since other learners draw too.
        statuses = {} if self.link.spec.ratio or one_shard else self._statuses
        while True:
            live = self._live(deadline)
            statuses = {index: statuses[index] for index in live if index in statuses}
            if fresh := not statuses:
                # A lone shard can check the table's limits itself, which saves a round trip.
                batches = self._batches_per_round(most, self._statuses) if one_shard else 0
                counts = dict.fromkeys(live, batches * size)
                responses = yield from self._ask(counts, deadline, admitted=not one_shard)
                if one_shard and responses and (part := responses[0].drawn()):
                    return self._round([part], None, batches)
                statuses = {index: response.message.status for index, response in responses.items()}
            if statuses and (shortfall := self._shortfall(statuses)):
                if fresh:
                    _wait([Look(self.link, statuses, shortfall)], shortfall, deadline)
            elif not one_shard and (
                drawn := (yield from self._split(statuses, live, size, most, deadline))
            ):
                return drawn
            else:
                deadline.check("the shards keep changing under this draw", answer_due=True)
            statuses = {}

    def look(self, deadline: Deadline) -> Asking[Look]:
        """Whether a batch could be drawn now."""
        while True:
            counts = dict.fromkeys(self._live(deadline), 0)
            with self._naming_the_table():
                responses = yield from self._ask(counts, deadline, admitted=True)
            if statuses := {
                index: response.message.status for index, response in responses.items()
            }:
                return Look(self.link, statuses, self._shortfall(statuses))

    def choice(self, deadline: Deadline) -> Choice:
        """What the next draw will have, once the table has a schema."""
        while not (schema := self.link.schema(deadline)):
            wait_until_ready([self], deadline)
        with self._naming_the_table():
            return self._choice_for(schema)

    @contextlib.contextmanager
    def _naming_the_table(self) -> Iterator[None]:
        """A mixture has several."""
        try:
            yield
        except InvalidInputError as error:
            raise InvalidInputError(f"drawing from {self.link.table!r}: {error}") from None

    def _choice_for(self, schema: Schema) -> Choice:
        return choose(resolve_view(self.link.spec, self.view, schema), schema, self.fields)

    def _live(self, deadline: Deadline) -> list[int]:
        """The shards that are up, once any is."""
        while not (live := [shard.index for shard in self._cluster.live]):
            for stream in self.link.streams:
                if stream.fault:
                    raise stream.fault
            deadline.check_silent(self._cluster.shards)
            time.sleep(deadline.interval)
        return live

    def _split(
        self, statuses: Statuses, live: list[int], size: int, most: int, deadline: Deadline
    ) -> Asking[Round | None]:
        """Splits the draws over the shards by mass. None if a shard could not give its part."""
        if not statuses:
            return None
        shards = sorted(index for index, status in statuses.items() if status.mass > 0)
        masses = np.array([statuses[index].mass for index in shards])
        batches = self._batches_per_round(most, statuses)
        count, rng, running = batches * size, self.link.rng, np.cumsum(masses)
        if self.distinct:
            points = rng.choice(int(running[-1]), count, replace=False)
        else:
            points = rng.random(count) * running[-1]
        picks = np.searchsorted(running[:-1], points, side="right").astype(np.uint16)
        wanted = np.bincount(picks, minlength=len(shards)).tolist()
        counts = dict.fromkeys(live, 0) | dict(zip(shards, wanted, strict=True))
        responses = yield from self._ask(counts, deadline, admitted=True)

        parts = []
        for index, share in zip(shards, (masses / running[-1]).tolist(), strict=True):
            if counts[index]:
                if index not in responses or not (part := responses[index].drawn()):
                    return None
                parts.append(part)
                part.probabilities = part.probabilities * share
        order = np.empty(count, np.int64)  # where each draw is, among the parts end to end
        order[np.argsort(picks, kind="stable")] = np.arange(count)
        return self._round(parts, order, batches)

    def _ask(self, counts: dict[int, int], deadline: Deadline, admitted: bool) -> Asking[Responses]:
        draws = {
            index: write_draw(self.view, count, self.distinct, admitted, self.fields, self.newest)
            for index, count in counts.items()
        }
        responses = yield from self.link.ask(draws, deadline)
        if self.newest or not (self.view is None or self.view.is_in_version_1):
            self._require_version_2(responses)
        # Copied, since a part of a message keeps all of it alive.
        self._statuses = {
            index: pb.Status.FromString(response.message.status.SerializeToString())
            for index, response in responses.items()
        }
        return responses

    def _require_version_2(self, responses: Responses) -> None:
        """A shard of version 1 leaves out what it doesn't know, and draws something else."""
        for index, response in responses.items():
            if not response.message.status.protocol:
                raise InvalidInputError(
                    f"{'newest=' if self.newest else self.view} needs version 2 of the protocol, "
                    f"and {self._cluster.shards[index]} speaks version 1: upgrade the server"
                )

    def _round(self, parts: list[Drawn], order: Array | None, batches: int) -> Round:
        schema = parts[0].schema
        if any(part.schema is not schema and part.schema != schema for part in parts[1:]):
            raise ReplayError("the shards disagree on the table's schema: restart them together")
        self.link.note_schema(schema)
        choice = self._choice_for(schema)
        if not choice.view.length_varies:
            blob_bytes = sum(part.chunk_bytes(schema.varying) for part in parts)
            count = len(parts[0].keys if order is None else order)
            self._draw_bytes = choice.view.cost(choice.step) + blob_bytes // count
        return Round(parts, order, choice, batches)

    def round_size(self, most: int) -> int:
        """How many batches are worth asking for at once, up to `most`."""
        if self._draw_bytes is None or self.distinct:
            return 1
        batch_bytes = self.batch_size * (self._draw_bytes + _KEY_AND_PROBABILITY)
        return max(min(most, _ROUND_BYTES // batch_bytes), 1)

    def _batches_per_round(self, most: int, statuses: Statuses) -> int:
        if most > 1 and self.link.spec.ratio:  # as many as would pass one by one
            steps = self.batch_size * (self.view.steps_per_draw if self.view else 1)
            most = min(most, 1 + int((self._lead(statuses) + self.link.spec.tolerance) // steps))
        return max(most, 1)

    def _lead(self, statuses: Statuses) -> float:
        """The ratio's lead, by the highest counts that any shard knows of each shard."""
        if not self.link.spec.ratio or not statuses:
            return 0
        ledgers = np.array([(each.inserted[:], each.sampled[:]) for each in statuses.values()])
        inserted, sampled = ledgers.max(axis=0).sum(axis=1).tolist()
        return self.link.spec.ratio.lead(inserted, sampled)

    def _shortfall(self, statuses: Statuses) -> Shortfall | None:
        spec = self.link.spec
        down = [shard for shard in self._cluster.shards if shard.index not in statuses]
        size = sum(status.size for status in statuses.values())
        for shard in down:  # its steps still count, or its loss would stop the draws
            inserted = max(status.inserted[shard.index] for status in statuses.values())
            size += min(inserted, spec.share(shard.index))
        mass = sum(status.mass for status in statuses.values())
        needed = self.batch_size if self.distinct else 0
        if (short := shortfall(spec, size, mass, needed, self._lead(statuses))) is None:
            return None
        reason = short.reason
        if short.lacks_data and self.newest and size >= spec.min_size:
            reason += f", among the newest {self.newest:,}"
            if spec.shards > 1:
                reason += f", of which a shard has {spec.share(0, self.newest):,}"
        full = [index for index, status in statuses.items() if status.full]
        if short.lacks_data and full:
            reason += (
                f". Shard {full[0]} is full, at its share of {statuses[full[0]].size:,} steps, so "
                f"more steps there may never end this wait. Ask for less, or raise capacity or "
                f"max_bytes"
            )
            if self.view is not None and spec.shards > 1:
                reason += ", or use fewer shards, since an episode lives on one"
        reason += "".join(f"; {shard} is down" for shard in down[:MOST_NAMED])
        return Shortfall(reason, short.lacks_data)


def wait_until_ready(samplers: list[Sampler], deadline: Deadline) -> None:
    """Until each could draw a batch."""
    while True:
        looks = together(*(each.look(deadline) for each in samplers))
        if not (shortfalls := [look.shortfall for look in looks if look.shortfall]):
            break
        worst = max(shortfalls, key=lambda each: each.lacks_data)
        # The actor that must bring the missing steps may be held by another table's ratio. A wait
        # for data on that table too lets it go on.
        watched = [
            look
            for look in looks
            if look.shortfall is worst or (worst.lacks_data and look.link.spec.ratio)
        ]
        _wait(watched, worst, deadline)
    for each in samplers:
        each.link.has_been_ready = True


def _wait(looks: list[Look], shortfall: Shortfall, deadline: Deadline) -> None:
    versions = {
        look.link.table: {index: status.version for index, status in look.statuses.items()}
        for look in looks
    }
    looks[0].link.cluster.wait_for_change(versions, shortfall, deadline)
    if shortfall.lacks_data:
        time.sleep(min(deadline.waited * _SLEEP_SHARE, _LONGEST_SLEEP))
