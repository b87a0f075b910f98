"""Gives a queue and its twin the same random requests, and compares them after each."""

import asyncio
import collections
import itertools
import random

import numpy as np

from replay_common.errors import LeaseLostError, ReplayError
from replay_common.leases import Ack, Take
from replay_server.core.queue.group import headers_of
from tests.server.queue import rows
from tests.server.queue.twin import Group, Twin

_LONGEST_STEP = 0.5  # seconds that count between two readings of the clock: two ticks
_PRIORITIES = [0.0, -0.0, 1.0, -1.0, 2.5, -2.5, 1e300, -1e300, 5e-324]
_TURNS = 12  # of the event loop, for a request and all that it wakes


class Play:
    def __init__(self, table, seed):
        self.twin, self.served, self.time = Twin(table, rows.weigh), None, 0.0
        self.numbers = {}  # of the groups, by key
        self.seen = collections.Counter()  # the kinds of answers
        self._rng, self._names = random.Random(seed), itertools.count(1)
        self._tasks, self._next_number = {}, 1
        self._inserts, self._granted, self._acks = [], {}, {}

    def clock(self):
        return self.time

    async def act(self):
        weights = {
            self.insert: 5,
            self.resend_insert: 1,
            self.take: 8,
            self.resend_take: 0.5,
            self.ack: 7,
            self.resend_ack: 1,
            self.release: 1.5,
            self.renew: 1,
            self.pass_time: 1,
        }
        await self._rng.choices(list(weights), weights.values())[0]()
        await self.compare()

    async def insert(self):
        if self.twin.inserts:
            return await self.resend_insert()
        rng, groups = self._rng, []
        for number in range(self._next_number, self._next_number + rng.choice([1, 2, 5, 12])):
            own = self._rows(rows.FIRST_FIELDS, rng.choice([1, 1, 2, 4]))
            groups.append(Group(number, own, rng.randrange(6), rng.choice(_PRIORITIES)))
        self._next_number += len(groups)
        columns = rows.columns_of([group.rows for group in groups])
        columns.versions = np.array([group.version for group in groups])
        columns.priorities = np.array([group.priority for group in groups])
        self._inserts.append((groups, columns))
        self._send_insert(groups, columns)

    async def resend_insert(self):
        """The first sending may be waiting still, with some of its groups stored."""
        if self._inserts and len(self.twin.inserts) < 3 and not self.twin.ended:
            self.seen["resent while waiting"] += bool(self.twin.inserts)
            self._send_insert(*self._rng.choice(self._inserts[-2:]))

    def _send_insert(self, groups, columns):
        self.twin.inserts[name := next(self._names)] = groups
        self._tasks[name] = asyncio.create_task(self.served.insert(0, columns, 1, groups[0].number))

    async def take(self):
        rng, name = self._rng, next(self._names)
        stage, most = rng.randrange(self.twin.last + 1), rng.choice([1, 2, 3, 6])
        take = Take(stage, most, rng.choice([1, most]), rng.choice([0] * 7 + [1, 2, 3]))
        if sum(each.stage == stage for each in self.twin.takes.values()) < 3:
            self.twin.takes[name] = take
            self._tasks[name] = asyncio.create_task(self.served.take(name, take, None))

    async def resend_take(self):
        if self.twin.heard:
            name = self._rng.choice(list(self.twin.heard))
            held = self.twin.leased(name)
            self.twin.renew(name)
            self._same(await self.served.take(name, Take(held[0].stage, 1, 1), 0), held)

    def _some_lease(self):
        """Mostly one that is open."""
        pool = self.twin.heard if self._rng.random() < 0.9 else self._granted
        return self._rng.choice(list(pool)) if pool else None

    async def ack(self):
        rng, name = self._rng, self._some_lease()
        if name is None or any(ack.lease == name for ack in self._acks.values()):
            return
        keys, groups = self._granted[name]
        keep = [rng.random() < 0.7 for _ in groups] if rng.random() < 0.3 else None
        kept, version = keep or [True] * len(groups), rng.choice([None, rng.randrange(6)])
        stage, after, data = groups[0].stage, [group.rows for group in groups], None
        replace = stage < self.twin.last and rng.random() < 0.4
        if replace:
            sizes = [rng.randint(int(each or not any(kept)), 3) for each in kept]
            after = [self._rows(rows.LATER_FIELDS, size) for size in sizes]
            data = rows.columns_of(after)
        elif stage < self.twin.last and (stage == 0 or rng.random() < 0.5):
            names = rng.choice([["reward"], ["reward", "text"], ["reward", "frame", "tokens"]])
            added = [self._rows(names, len(own)) for own in after]
            data, after = rows.columns_of(added), list(map(_with_fields, after, added))
        ack = Ack(name, keys, data, replace, version, keep and np.array(keep))
        sender, expected = rng.randint(2, 4), self.twin.ack(name, after, kept, version)
        try:
            await self.served.ack(ack, sender)
        except LeaseLostError:
            assert expected is LeaseLostError
            self.seen["lost ack"] += 1
        else:
            assert expected is None
            self._acks[sender] = ack

    async def resend_ack(self):
        for sender, ack in self._acks.items():
            await self.served.ack(ack, sender)

    async def release(self):
        withdraw = self.twin.takes and self._rng.random() < 0.4
        if name := self._rng.choice(list(self.twin.takes)) if withdraw else self._some_lease():
            self.twin.release(name)
            self.served.release([name])

    async def renew(self):
        if name := self._some_lease():
            self.twin.renew(name)
            self.served.renew([name])

    async def pass_time(self):
        for seconds in self._rng.choices([0.25, 0.5, 1000], k=self._rng.randint(1, 6)):
            self.time, before = self.time + seconds, len(self.twin.heard)
            self.twin.pass_time(min(seconds, _LONGEST_STEP))
            self.seen["lapse"] += before - len(self.twin.heard)
            self.served.lapses.check()
            await self.compare()

    async def end_input(self):
        self.twin.ended = True
        await self.served.end_input()
        await self.compare()

    async def hang_up(self):
        """Ends the requests that wait. The newest go first, so that none gets another's turn."""
        while self._tasks:
            _, task = self._tasks.popitem()
            task.cancel()
            await asyncio.wait([task])
        self.twin.takes.clear()
        self.twin.inserts.clear()

    async def connect(self, served):
        """As a client does, it sends its last insert again."""
        self.served = served
        self.twin.restart()
        await self.compare(every_row=True)
        if self._inserts:
            self._send_insert(*self._inserts[-1])
            await self.compare()

    def _rows(self, names, count):
        return tuple(rows.row(names, self._rng.randrange(40)) for _ in range(count))

    async def compare(self, every_row=False):
        twin, queue = self.twin, self.served.queue
        twin.settle()
        for _ in range(_TURNS):
            await asyncio.sleep(0)
        answers, twin.answers = twin.answers, {}
        assert {name for name, task in self._tasks.items() if task.done()} == answers.keys()
        for name, expected in answers.items():
            self._compare_answer(name, self._tasks.pop(name), expected)
        assert collections.Counter(vars(queue.counters)) == twin.counters
        assert (queue.size, queue.bytes, queue.ended) == (twin.size, twin.bytes, twin.ended)
        held = rows.places(queue)
        assert held.keys() == {(group.stage, group.lease) for group in twin.groups}
        for (stage, lease), groups in held.items():
            expected = twin.leased(lease) if lease else twin.ready(stage)
            self._same_keys(headers_of(groups)["key"].tolist(), expected)
            if every_row:
                self._same(rows.joined(groups, queue.stages[stage].schema), expected)
        for number, stage in enumerate(queue.stages):
            assert len(stage.ready) == len(twin.ready(number))
            assert len(stage) == sum(group.stage == number for group in twin.groups)
        assert [self.numbers[key] for key in sorted(self.numbers)] == sorted(
            set(self.numbers.values())
        ), "keys rise with inserts, and a group keeps its own"

    def _compare_answer(self, name, task, expected):
        try:
            answer = task.result()
        except ReplayError as error:
            assert type(error) is expected
            self.seen[expected.__name__] += 1
            return
        if isinstance(expected, list):
            self._same(answer, expected)
            self._granted[name] = answer.keys, expected
        else:
            assert (answer and (type(answer[0]), answer[1])) == expected

    def _same(self, groups, expected):
        self._same_keys(groups.keys.tolist(), expected)
        assert [each[1:] for each in rows.described(groups)] == [
            (each.delivery, each.version, each.priority, rows.values_of(each.rows))
            for each in expected
        ]

    def _same_keys(self, keys, expected):
        assert len(keys) == len(expected)
        for key, group in zip(keys, expected, strict=True):
            assert self.numbers.setdefault(key, group.number) == group.number


def _with_fields(own, added):
    pairs = zip(own, added, strict=True)
    return tuple(tuple(sorted((dict(old) | dict(new)).items())) for old, new in pairs)
