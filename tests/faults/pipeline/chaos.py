"""Kills and freezes a pipeline's workers and its shard at random moments, then audits every group.

python -m tests.faults.pipeline.chaos --kills 200 --seed 1
"""

import collections
import contextlib
import random
import signal
import sys
import time

from replay_client import Learner
from replay_server import Table
from replay_server.storage.layout import NEW_SNAPSHOT
from tests.faults.chaos import finish, main, start_client, transports
from tests.faults.pipeline.audit import audit, read_leases
from tests.faults.pipeline.workers import STAGES
from tests.support.shards import Shards
from tests.support.waiting import eventually

LEASE = 1.0  # seconds
TABLE = Table("work", "queue", 200, stages=STAGES, max_started=40, lease=LEASE, ragged=["tokens"])
_WORKERS_AT_A_STAGE = 2
_SNAPSHOT_WAIT = 8.0  # seconds; after that, a kill that was meant for a snapshot goes ahead


class PipelineChaos(contextlib.ExitStack):
    """The seed fixes the faults and their order. Where each one lands is up to the scheduler."""

    def __init__(self, directory, seed):
        super().__init__()
        self._directory, self._random = directory, random.Random(seed)
        self._transports = transports(seed)
        self._workers, self._hired = [], 0  # each with its stage
        self.tally = collections.Counter()

    def run(self, kills):
        self._shards = self.enter_context(Shards([TABLE], 1, self._directory / "data"))
        feeder = self._start("feed")
        self._workers = [self._hire(stage) for stage in STAGES * _WORKERS_AT_A_STAGE]
        turns = [self._kill_shard, self._kill_worker, self._kill_worker]
        for kill in range(kills):
            if kill % len(turns) == 0:
                self._random.shuffle(turns)
                self._wait_for_work()
            if kill % 12 in (1, 2):
                (self._freeze_worker if kill % 12 == 1 else self._freeze_shard)()
            if kill % 24 == 23:
                self._kill_in_snapshot()
            else:
                self._upset_network()
                turns[kill % len(turns)]()
            self._shards.heal()
            for client in [feeder, *(worker for worker, _ in self._workers)]:
                assert client.poll() is None, f"{client.args} failed"
        inserted = int(finish(feeder))
        for worker, _ in self._workers:
            finish(worker)
        self._shards.restart(0)  # so that the audit sees only what the disk holds
        with Learner(self._shards.addresses) as learner:
            info = learner.info("work")
        assert (info.size, info.bytes, info.dropped) == (0, 0, 0), info
        self.tally["groups redelivered"] = info.redelivered
        return audit(read_leases(self._directory.glob("*.txt")), inserted, info.finished)

    def _wait_for_work(self):
        """Or the faults might land on a pipeline that stands still."""
        with Learner(self._shards.addresses) as learner:
            before = learner.info("work").finished
            eventually(lambda: learner.info("work").finished > before + TABLE.max_started)

    def _upset_network(self):
        """The fault is left on, so that kills catch acks that have counted, unconfirmed."""
        self._pause(0.2)
        fault = self._random.choice(["cut", "stall", "drop_replies", "drop_replies", None])
        if fault:
            getattr(self._shards.proxies[0], fault)()
            self.tally[f"network: {fault}"] += 1
            self._pause(0.1)

    def _freeze_worker(self):
        worker, _ = self._random.choice(self._workers)
        worker.send_signal(signal.SIGSTOP)
        time.sleep(1.5 * LEASE)
        worker.send_signal(signal.SIGCONT)
        self.tally["workers frozen"] += 1

    def _freeze_shard(self):
        self._shards.freeze(0)
        time.sleep(1.5 * LEASE)
        self._shards.heal()
        self.tally["shards frozen"] += 1

    def _kill_worker(self):
        victim, stage = self._workers.pop(self._random.randrange(len(self._workers)))
        victim.kill()
        victim.communicate()
        self.tally["workers killed"] += 1
        self._workers.append(self._hire(stage))

    def _kill_shard(self):
        self._shards.kill(0)
        self.tally["shards killed"] += 1
        self.tally["shards killed in a snapshot"] += self._in_snapshot()

    def _kill_in_snapshot(self):
        give_up = time.monotonic() + _SNAPSHOT_WAIT
        while not self._in_snapshot() and time.monotonic() < give_up:
            time.sleep(0.002)
        self._kill_shard()

    def _in_snapshot(self):
        return any(self._directory.glob(f"data/*/*/{NEW_SNAPSHOT}"))

    def _pause(self, most):
        time.sleep(self._random.uniform(0, most))

    def _hire(self, stage):
        self._hired += 1
        notes = self._directory / f"{self._hired}.txt"
        return self._start("work", stage, self._hired, notes), stage

    def _start(self, role, *args):
        command = [sys.executable, "-m", "tests.faults.pipeline.workers", role]
        command += [*self._shards.proxied, *map(str, args)]
        process = start_client(command, next(self._transports))
        self.enter_context(process)
        self.callback(process.kill)
        return process


if __name__ == "__main__":
    sys.exit(main(PipelineChaos, __doc__))
