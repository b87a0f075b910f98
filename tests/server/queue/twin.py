"""A queue as the manual describes it, in one plain list. It is slow, and easy to believe."""

import collections
from dataclasses import dataclass

from replay_common.errors import InputEndedError, InvalidInputError, LeaseLostError, QueueEndedError

RESTART_GRACE = 2.0  # seconds


@dataclass(eq=False)
class Group:
    number: int  # rises with each insert
    rows: tuple
    version: int
    priority: float
    stage: int = 0
    delivery: int = 1
    lease: int = 0


class Twin:
    """A request that may wait has a name, and its outcome appears in `answers`."""

    def __init__(self, table, weigh):
        self.table, self._weigh, self.last = table, weigh, len(table.stages) - 1
        self.groups, self.ended, self.now = [], False, 0.0
        self.heard, self.takes, self.inserts, self.answers = {}, {}, {}, {}
        self.counters = collections.Counter()
        self.history = set()  # each group's rows at each stage that it has reached
        self._admitted = set()

    @property
    def size(self):
        return sum(len(group.rows) for group in self.groups)

    @property
    def bytes(self):
        return sum(self._weigh(group.rows) for group in self.groups)

    def ready(self, stage):
        return self._in_order(g for g in self.groups if g.stage == stage and not g.lease)

    def leased(self, lease):
        return self._in_order(group for group in self.groups if group.lease == lease)

    def _in_order(self, groups):
        key = {
            "fifo": lambda group: group.number,
            "lifo": lambda group: -group.number,
            "priority": lambda group: (-group.priority, group.number),
        }
        return sorted(groups, key=key[self.table.order])

    def ack(self, lease, rows, keep, version):
        """`rows` are each group's afterwards."""
        if lease not in self.heard:
            return LeaseLostError
        for group, own, kept in zip(self.leased(lease), rows, keep, strict=True):
            if not kept or group.stage == self.last:
                self.groups.remove(group)
                self.counters["finished" if kept else "dropped"] += 1
            else:
                group.stage, group.rows, group.delivery, group.lease = group.stage + 1, own, 1, 0
                group.version = group.version if version is None else version
                self.history.add((group.number, group.stage, own))
        del self.heard[lease]
        return None

    def release(self, lease):
        if self.takes.pop(lease, None):
            self.answers[lease] = LeaseLostError
        for group in self.leased(lease):
            group.lease, group.delivery = 0, group.delivery + 1
        self.heard.pop(lease, None)

    def renew(self, lease):
        if lease in self.heard:
            self.heard[lease] = self.now

    def pass_time(self, seconds):
        self.now += seconds
        for lease, heard in list(self.heard.items()):
            if self.now - heard > self.table.lease:
                self.release(lease)

    def restart(self):
        self.heard = dict.fromkeys(self.heard, self.now + RESTART_GRACE)

    def settle(self):
        """Answers all that can be answered. Takes go before inserts."""
        while sum(map(self._serve, range(self.last + 1))) or self._admit():
            pass

    def _to_admit(self):
        groups = next(iter(self.inserts.values()), [])
        return [group for group in groups if group.number not in self._admitted]

    def _fits(self, group):
        fits_bytes = self.bytes + self._weigh(group.rows) <= self.table.max_bytes
        return fits_bytes and self.size + len(group.rows) <= self.table.capacity

    def _admit(self):
        if not self.inserts:
            return False
        rest, before = self._to_admit(), len(self.groups)
        while rest and not self.ended and self._fits(rest[0]):
            self.groups.append(group := rest.pop(0))
            self._admitted.add(group.number)
            self.history.add((group.number, 0, group.rows))
            self.counters["inserted"] += len(group.rows)
        if rest and not self.ended:
            return len(self.groups) > before
        del self.inserts[name := next(iter(self.inserts))]
        unstored = sum(len(group.rows) for group in rest)
        self.answers[name] = (InputEndedError, unstored) if rest else None
        if self.groups[before:]:  # takes see them before the next insert is looked at
            held, self.inserts = self.inserts, {}
            self.settle()
            self.inserts = held
        return True

    def _serve(self, stage):
        """The stage's oldest takes, until one must wait. Returns whether anything changed."""
        before = len(self.groups), len(self.takes)
        for lease, take in list(self.takes.items()):
            if take.stage == stage:
                if not (answer := self._answer(lease, take)):
                    break
                self.answers[lease] = answer
                del self.takes[lease]
        return before != (len(self.groups), len(self.takes))

    def _answer(self, lease, take):
        for group in self.ready(take.stage):
            if group.version < take.min_version:
                self.groups.remove(group)
                self.counters["dropped"] += 1
        ready, most, least = self.ready(take.stage), take.groups, take.at_least
        if take.stage == 0 and self.table.max_started:
            started = sum(bool(group.stage or group.lease) for group in self.groups)
            most = min(most, self.table.max_started - started)
        if self.ended and not any(group.stage < take.stage for group in self.groups):
            if not any(group.stage == take.stage for group in self.groups):
                return QueueEndedError
            least = max(min(least, len(ready)), 1)
        if min(most, len(ready)) < least:
            is_full = (rest := self._to_admit()) and not self._fits(rest[0])
            return InvalidInputError if is_full and len(ready) == len(self.groups) else None
        for group in ready[:most]:
            group.lease = lease
            self.counters["redelivered"] += group.delivery > 1
            self.counters["sampled"] += len(group.rows) * (take.stage == self.last)
        self.heard[lease] = self.now
        return [Group(**vars(group)) for group in ready[:most]]
