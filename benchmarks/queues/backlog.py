"""A queue that keeps so many groups waiting, and times takes from it."""

import heapq
import itertools
from contextlib import ExitStack

import numpy as np
import psutil

from benchmarks.meter import Meter, Span
from benchmarks.queues.cargo import check_order
from replay_client import Actor
from replay_server import Server, Table

_FRESH = 10**9  # a version that no take's `min_version` reaches
_PIECE, _STALE = 10_000, 16


class Backlog:
    """Groups get their version from the ack of a first stage, the only way to give it in bulk."""

    def __init__(self, order: str, waiting: int, resources: ExitStack) -> None:
        others = psutil.Process().children(recursive=True)
        stages, room = ["stamp", "wait"], waiting + _PIECE
        table = Table("work", kind="queue", capacity=room, order=order, stages=stages)
        server = resources.enter_context(Server([table]))
        self._actor = resources.enter_context(Actor(server.address))
        self._meter = Meter()
        self._meter.servers = [each for each in self._meter.servers if each not in others]
        self._order, self._inserted, self._versions = order, 0, itertools.count(1)
        self._expected: list[int] = []  # a heap: a group's rank, above 32 bits of its number
        for start in range(0, waiting, _PIECE):
            self._add(min(_PIECE, waiting - start), _FRESH)

    def span(self, takes: int, by_version: bool) -> Span:
        """By version, `min_version` rises with every take, and the first has groups to drop."""
        self._add(takes, _FRESH)
        if by_version:
            self._add(_STALE, version=0)
        taken = []
        self._meter.wait_until_idle()
        for _ in range(takes):
            least = next(self._versions) if by_version else None
            with self._actor.take("work", stage="wait", min_version=least) as lease:
                taken.append(int(lease.data["number"][0]))
        span = self._meter.read(takes)
        check_order(taken, [heapq.heappop(self._expected) % 2**32 for _ in range(takes)])
        check_order(self._actor.info("work").size, len(self._expected))
        return span

    def _add(self, count: int, version: int) -> None:
        numbers = np.arange(self._inserted, self._inserted + count)
        self._inserted += count
        scattered = numbers * 7_919 % 1_009 + 1
        priorities = scattered if self._order == "priority" else None
        self._actor.insert_batch("work", {"number": numbers}, priorities)
        self._actor.take("work", count, stage="stamp", at_least=count).ack(version=version)
        if version == _FRESH:
            ranks = {"fifo": numbers, "lifo": -numbers, "priority": -scattered}[self._order]
            for entry in (ranks * 2**32 + numbers).tolist():
                heapq.heappush(self._expected, entry)
