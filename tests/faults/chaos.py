"""Kills shards and actors at random moments, then audits every step.

python -m tests.faults.chaos --kills 200 --seed 1
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from replay_server import Server
from replay_server.storage.layout import NEW_SNAPSHOT
from tests.faults.audit import audit
from tests.faults.workload import TABLES, read_receipts
from tests.support.processes import ROOT
from tests.support.shards import Shards
from tests.support.waiting import PATIENCE, eventually

SHARDS = ACTORS = 2
_SNAPSHOT_WAIT = 20.0  # seconds; after that, a kill that was meant for a snapshot goes ahead


class Chaos(contextlib.ExitStack):
    """The seed fixes the faults and their order. Where each one lands is up to the scheduler."""

    def __init__(self, directory, seed):
        super().__init__()
        self._directory, self._seed, self._random = directory, seed, random.Random(seed)
        self._actors, self._hired = [], 0
        self._transports = transports(seed)
        self._inherited = collections.defaultdict(set)  # the journals that each shard began with
        self.tally = collections.Counter()

    def run(self, kills):
        self._shards = self.enter_context(Shards(TABLES, SHARDS, self._directory / "data"))
        self._actors = [self._hire() for _ in range(ACTORS)]
        learner = self._start("learn", self._seed, rewritten := self._directory / "rewritten")
        eventually(lambda: len(read_receipts(self._directory)) == ACTORS)
        admin = self._run("administer", ",".join(self._shards.proxied), self._directory)
        turns = [self._kill_shard, self._kill_in_snapshot, self._kill_actor]
        for kill in range(kills):
            if kill % len(turns) == 0:
                self._random.shuffle(turns)
            self._upset_network()
            turns[kill % len(turns)]()
            self._shards.heal()
            for client in [*self._actors, learner, admin]:
                assert client.poll() is None, f"{client.args} failed"
        self.tally["admin's changes"] = int(finish(admin))
        self.tally["batches drawn"] = int(finish(learner))
        for actor in self._actors:
            finish(actor)
        self._shards.restart(*range(SHARDS))  # so that the audit sees only what the disk holds
        self.tally["rewards written back"] = len(ids := np.fromfile(rewritten, np.int64))
        restored = self._audit_checkpoint()
        assert restored.passed, restored
        self.tally["steps in a checkpoint"] = restored.stored
        return audit(self._shards.addresses, read_receipts(self._directory), ids)

    def _upset_network(self):
        """The last fault is left on, so that kills catch inserts that are stored, unconfirmed."""
        for _ in range(2):
            self._shards.heal()
            self._pause(0.4)
            fault = self._random.choice(["cut", "stall", "drop_replies"])
            getattr(self._random.choice(self._shards.proxies), fault)()
            self.tally[f"network: {fault}"] += 1
            self._pause(0.3)

    def _kill_actor(self):
        victim = self._actors.pop(self._random.randrange(ACTORS))
        victim.kill()
        victim.wait()
        self.tally["actors killed"] += 1
        self._actors.append(self._hire())

    def _kill_in_snapshot(self):
        self._shards.heal()
        index, give_up = self._random.randrange(SHARDS), time.monotonic() + _SNAPSHOT_WAIT
        while not self._in_snapshot(index) and time.monotonic() < give_up:
            time.sleep(0.001)
        self._pause(0.004)
        self._kill_shard(index)

    def _kill_shard(self, index=None):
        index = self._random.randrange(SHARDS) if index is None else index
        self._shards.kill(index)
        self.tally["shards killed"] += 1
        self.tally["shards killed in a snapshot"] += self._in_snapshot(index)
        self._inherited[index] = set(self._files(index, "journal-*"))
        self._pause(0.3)

    def _in_snapshot(self, index):
        # A snapshot that was killed leaves its second journal behind: only a new one counts.
        journals = sorted(self._files(index, "journal-*"))
        return bool(self._files(index, NEW_SNAPSHOT)) or any(
            older.parent == newer.parent and newer not in self._inherited[index]
            for older, newer in itertools.pairwise(journals)
        )

    def _files(self, index, pattern):
        return list(self._directory.glob(f"data/shard-{index}/*/{pattern}"))

    def _pause(self, most):
        time.sleep(self._random.uniform(0, most))

    def _hire(self):
        self._hired += 1
        return self._start("act", self._hired, self._seed, self._directory / f"{self._hired}.txt")

    def _start(self, role, *args):
        return self._run("workload", role, ",".join(self._shards.proxied), *args)

    def _run(self, module, *args):
        command = [sys.executable, "-m", f"tests.faults.{module}", *map(str, args)]
        process = start_client(command, next(self._transports))
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def _audit_checkpoint(self):
        name, receipts = json.loads((self._directory / "checkpoint.json").read_text())
        saved = self._directory / "data" / "checkpoints" / name
        with Server([], shards=SHARDS, data_dir=self._directory / "back", restore=saved) as server:
            return audit(server.addresses, {int(n): each for n, each in receipts.items()}, None)


def transports(seed):
    """Clients take turns, and the seed says who begins."""
    return itertools.islice(itertools.cycle(["grpc", "auto"]), seed % 2, None)


def start_client(command, transport):
    """The proxies see a local client's calls, but not its streams."""
    variables = os.environ | {"REPLAY_TRANSPORT": transport}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, env=variables, **pipes)


def finish(client):
    output, _ = client.communicate(timeout=PATIENCE)
    assert client.returncode == 0, f"{client.args} failed"
    return output


def main(kind, description):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments, start = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, kind(Path(folder), arguments.seed) as chaos:
        result = chaos.run(arguments.kills)
    for name, count in [*sorted(chaos.tally.items()), *vars(result).items()]:
        print(f"{name:<28}{count:>12,}")
    print(f"{'Passed' if result.passed else 'FAILED'} after {time.monotonic() - start:.0f} s")
    return int(not result.passed)


if __name__ == "__main__":
    sys.exit(main(Chaos, __doc__))
