"""This server's queue, with the default settings."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.contenders import Setting
from benchmarks.queues.cargo import Cargo
from benchmarks.queues.carrier import Carrier
from benchmarks.tapes import Columns
from replay_client import Actor, Learner
from replay_server import Server, Table


class Queue(Carrier):
    label = "This server"
    settings = tuple({"takes": takes, "prefetch": n} for takes in (4, 16) for n in (0, 2, 4))

    def __init__(self, cargo: Cargo, resources: ExitStack) -> None:
        enter, self._take = resources.enter_context, cargo.take
        data_dir = enter(tempfile.TemporaryDirectory()) if cargo.journal else None
        server = enter(Server([Table("work", kind="queue", capacity=10_000)], data_dir=data_dir))
        actor, self._learner = enter(Actor(server.address)), enter(Learner(server.address))
        self._insert = actor.insert_group if cargo.rows > 1 else actor.insert
        self._prefetch, self._leases = 0, self._learner.leases("work", self._take)

    def carry(self, groups: list[Columns], setting: Setting) -> Iterator[Columns]:
        for group in groups:
            self._insert("work", group)
        if setting["prefetch"] != self._prefetch:
            self._prefetch = setting["prefetch"]
            self._leases = self._learner.leases("work", self._take, prefetch=self._prefetch)
        for _ in range(setting["takes"]):
            with next(self._leases) as lease:
                yield lease.data

    def held(self) -> int:
        return self._learner.info("work").size
