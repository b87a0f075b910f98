"""Draws ahead of the learner, on background threads."""

import collections
import math
import threading
import weakref
from typing import Self

from replay_client.batch import Anneal, Batch
from replay_client.cluster.patience import Patience
from replay_client.drawing.assemble import Unweighted
from replay_client.drawing.sampler import Sampler


class Batches:
    """An endless iterator. After an error it can go on. Closing or dropping it ends its draws."""

    def __init__(
        self,
        learner: object,
        sampler: Sampler,
        beta: float | Anneal,
        prefetch: int,
        timeout: float | None,
    ) -> None:
        self._learner = learner  # which would close if it were dropped
        self._beta, self._timeout = beta, timeout
        self._fetcher = _Fetcher(sampler, prefetch)
        weakref.finalize(self, self._fetcher.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self._fetcher.take(self._timeout).weighted(self._beta)

    def close(self) -> None:
        self._fetcher.stop()


class _Fetcher:
    """Two threads take turns, so that shards draw one round while the other is unpacked."""

    def __init__(self, sampler: Sampler, prefetch: int) -> None:
        self._sampler, self._session = sampler, sampler.exchange.session
        # Under a ratio, each round is judged by the counts that the one before it left.
        self._wanted_threads = 1 if sampler.exchange.spec.samples_per_insert else min(prefetch, 2)
        # A round costs a message for each shard, so with more shards it has more of the batches.
        shards = len(sampler.exchange.cluster.shards)
        self._longest_round = max(prefetch - math.ceil(prefetch / max(shards, 2)), 1)
        self._round = 1
        self._room = prefetch  # batches that may still be asked for
        self._threads = 0
        self._ready: collections.deque[Unweighted] = collections.deque()
        self._error: Exception | None = None
        self._patience: Patience | None = None  # of the latest round, for its reason
        # Reentrant, since the collector may call `stop`. Entered directly, as a stream's is.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._stopped = False

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._changed.notify_all()

    def take(self, timeout: float | None) -> Unweighted:
        self._session.check()
        with self._lock:
            if self._stopped:
                raise StopIteration
            if not self._ready:
                self._wait_for_batch(timeout)
            self._room += 1
            if self._room >= self._round:
                self._changed.notify_all()
            return self._ready.popleft()

    def _wait_for_batch(self, timeout: float | None) -> None:
        patience = self._session.patience(timeout)
        while not self._ready:
            if self._stopped:
                raise StopIteration
            if self._error is not None:
                error, self._error = self._error, None
                raise error
            while self._threads < self._wanted_threads:
                self._threads += 1
                threading.Thread(target=self._run, name="replay prefetch", daemon=True).start()
            self._changed.wait(patience.tick)
            if not self._ready and self._error is None:
                patience.check_silent(self._sampler.exchange.cluster.shards)
                reason = self._patience.reason if self._patience else ""
                patience.check(reason or "no answer yet from the server", answer_due=not reason)

    def _over(self) -> bool:
        return self._stopped or self._session.closed

    def _run(self) -> None:
        while True:
            with self._lock:
                while self._room < self._round and not self._over():
                    self._changed.wait(timeout=1)
                if self._over():
                    return
                asked = self._round
                self._room -= asked
            # Only the learner's own wait logs or gives up: an outage may end before it begins.
            patience = Patience(None, math.inf, self._over, quiet=True)
            self._patience = patience
            batches, error = [], None
            try:
                batches = self._sampler.draw(asked, patience)
            except Exception as caught:
                error = caught
            with self._lock:
                self._ready += batches
                self._room += asked - len(batches)
                self._round = self._sampler.fitting(self._longest_round)
                self._changed.notify_all()
                if error is not None:
                    self._error = error
                    self._threads -= 1
                    return
                self._error = None  # the other thread's trouble has passed
