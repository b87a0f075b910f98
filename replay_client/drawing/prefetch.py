"""Draws ahead of the learner, on background threads."""

import collections
import math
import threading
import weakref
from typing import Self

from replay_client.batch import Anneal, Batch
from replay_client.drawing.assemble import Unfinished
from replay_client.drawing.mixture import Mixture
from replay_client.drawing.sampler import Sampler
from replay_client.session.deadline import Deadline
from replay_client.session.interrupts import Notifier

_THREADS = 3


class Batches:
    """An endless iterator. After an error it can go on. Closing or dropping it ends its draws."""

    def __init__(
        self,
        learner: object,
        sampler: Sampler | Mixture,
        beta: float | Anneal,
        prefetch: int,
        timeout: float | None,
    ) -> None:
        self._learner = learner  # kept alive, since a dropped client closes
        self._beta, self._timeout = beta, timeout
        self._fetcher = _Fetcher(sampler, prefetch)
        weakref.finalize(self, self._fetcher.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self._fetcher.take(self._timeout).finish(self._beta)

    def close(self) -> None:
        self._fetcher.stop()


class _Fetcher:
    """Draws in rounds, each of which is one request to each shard, for one or more batches.

    Threads take turns, so that the shards draw one round while others are unpacked.
    """

    def __init__(self, sampler: Sampler | Mixture, prefetch: int) -> None:
        self._sampler, links = sampler, sampler.links
        self._session, self._cluster = links[0].session, links[0].cluster
        # Under a ratio, each round is judged by the counts that the one before it left.
        self._wanted_threads = (
            1 if any(link.spec.ratio for link in links) else min(prefetch, _THREADS)
        )
        # A round costs a message for each shard and table, so with more it has more of the batches.
        messages = len(self._cluster.shards) * len(links)
        self._longest_round = max(prefetch - math.ceil(prefetch / max(messages, 2)), 1)
        self._prefetch, self._round = prefetch, 1
        self._threads = self._asked = 0  # `_asked` counts the batches that are on their way
        self._ready: collections.deque[Unfinished] = collections.deque()
        self._error: Exception | None = None
        self._deadline: Deadline | None = None  # of the latest round, for its reason
        # The learner's thread never takes this lock, since a Ctrl-C could leave it held.
        self._lock = threading.Lock()
        self._arrived, self._taken = Notifier(), Notifier()
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        self._ready.clear()  # The collector would be late to free them.
        self._arrived.notify()
        self._taken.notify()

    def take(self, timeout: float | None) -> Unfinished:
        self._session.check()
        deadline = None
        while not self._stopped:
            try:
                batch = self._ready.popleft()
            except IndexError:
                self._wait_for_batch(deadline := deadline or self._session.deadline(timeout))
                continue
            if self._has_room():
                self._taken.notify()
            return batch
        raise StopIteration

    def _wait_for_batch(self, deadline: Deadline) -> None:
        def has_news() -> bool:
            return bool(self._ready or self._error or self._stopped)

        if self._error is not None:
            error, self._error = self._error, None
            raise error
        if self._threads < self._wanted_threads:
            self._session.worker.run(self._start_threads)
        self._arrived.wait(has_news, deadline.interval)
        if not has_news():
            deadline.check_silent(self._cluster.shards)
            reason = self._deadline.reason if self._deadline else ""
            deadline.check(reason or "no answer yet from the server", answer_due=not reason)

    def _start_threads(self) -> None:
        with self._lock:
            while self._threads < self._wanted_threads:
                threading.Thread(target=self._run, name="replay prefetch", daemon=True).start()
                self._threads += 1

    def _has_room(self) -> bool:
        return self._asked + len(self._ready) + self._round <= self._prefetch

    def _ended(self) -> bool:
        return self._stopped or self._session.closed

    def _run(self) -> None:
        while not self._ended():
            with self._lock:
                asked = self._round if self._has_room() else 0
                self._asked += asked
            if not asked:
                self._taken.wait(lambda: self._has_room() or self._ended(), timeout=1)
                continue
            # Only the learner's own wait logs or gives up: an outage may end before it begins.
            deadline = Deadline(None, math.inf, self._ended, quiet=True)
            self._deadline = deadline
            batches, error = [], None
            try:
                batches = self._sampler.draw(asked, deadline)
            except Exception as caught:
                error = caught
            with self._lock:
                self._ready += [] if self._stopped else batches
                self._asked -= asked
                self._round = self._sampler.round_size(self._longest_round)
                self._error = error  # a success clears another thread's error
                if error is not None:
                    self._threads -= 1
            del batches  # or they would stay in memory while this thread waits
            self._arrived.notify()
            if error is not None:
                return
            if self._has_room():
                self._taken.notify()
