"""Shard processes that nothing restarts, each also behind a proxy, and what they hold."""

import contextlib
import functools
import os
import resource
import signal
from typing import NamedTuple

import numpy as np
import psutil

from replay_client import Learner
from replay_client.reading import read_pages
from replay_server.config import ShardConfig
from replay_server.process.launcher import ShardProcess
from tests.support import eventually
from tests.support.calls import reaches
from tests.support.ports import free_ports
from tests.support.proxy import Proxy


class Shards:
    """`addresses` lead straight to the shards, and `proxied` through `proxies`."""

    def __init__(self, tables, count, data_dir=None, memory=8 << 30):
        ports = free_ports(2 * count)
        self.addresses = [f"127.0.0.1:{port}" for port in ports[:count]]
        self.proxies = list(map(Proxy, ports[count:], ports[:count]))
        self.proxied = [proxy.address for proxy in self.proxies]
        self._configs = [
            ShardConfig(
                cluster=f"test-{ports[0]}",
                index=index,
                peers=self.addresses,
                host="127.0.0.1",
                port=ports[index],
                tables=tables,
                memory=memory,
                data_dir=data_dir,
                fsync="second",
                salvage=False,
                token=None,
                tls=None,
                seed=index,
            )
            for index in range(count)
        ]
        self._running = {}

    def start(self, *indexes):
        for index in indexes:
            self._running[index] = ShardProcess(self._configs[index])
        for index in indexes:
            self._running[index].wait_until_serving()

    def kill(self, *indexes, how=signal.SIGKILL):
        for index in indexes:
            process = self._running.pop(index).process
            process.send_signal(how)
            process.wait()

    def pid(self, index):
        return self._running[index].process.pid

    def set_tables(self, tables):
        """For the shards that start from now on."""
        self._configs = [each.model_copy(update={"tables": tables}) for each in self._configs]

    def meet(self):
        """Return once the first shard has swapped news with every other."""
        for index in range(1, len(self.addresses)):
            eventually(functools.partial(reaches, self.addresses[0], index))

    def restart(self, *indexes):
        self.kill(*indexes)
        self.start(*indexes)

    def freeze(self, index):
        process = self._running[index].process
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)

    def heal(self):
        """Undo every fault."""
        for shard in self._running.values():
            shard.process.send_signal(signal.SIGCONT)
        for proxy in self.proxies:
            proxy.heal()
        self.start(*(each.index for each in self._configs if each.index not in self._running))

    def __enter__(self):
        try:
            self.heal()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.kill(*self._running)
        for proxy in self.proxies:
            proxy.close()


def pages(addresses, table):
    """Each shard's index with each of its pages."""
    with Learner(addresses) as reader:
        for shard in reader.info(table).shards:
            for page in read_pages(reader, table, shard.index):
                yield shard.index, page


def stored_items(addresses, table):
    """A table's integer items, sorted."""
    columns = [page.columns()[0] for _, page in pages(addresses, table)]
    return sorted(np.concatenate(columns).tolist()) if columns else []


class Run(NamedTuple):
    shard: int
    start: int  # its first step's number in its episode
    obs: list[int]
    ending: int


def stored_runs(addresses, table):
    """The stretches of episodes in a small table of integer observations, by their first."""
    runs = []
    for shard, page in pages(addresses, table):
        stored = page.steps.runs
        pieces = np.split(page.columns()[0], np.cumsum(stored["length"] + 1)[:-1])
        for run, obs in zip(stored, pieces, strict=True):
            runs.append(Run(shard, int(run["start"]), obs.tolist(), int(run["ending"])))
    return sorted(runs, key=lambda run: run.obs)


def play(writer, first, stop, *, terminated=False):
    """Act on observations `first` to `stop`, in an episode that has got as far as `first`."""
    for obs in range(first, stop):
        writer.step(-obs, obs + 1, obs / 2, terminated and obs == stop - 1, False)


def is_up(client, table, index):
    return client.info(table).shards[index].up


@contextlib.contextmanager
def full_disk(pid, room=1):
    """A limit on the size of files fails writes as a full disk does, and needs no mount."""
    process = psutil.Process(pid)
    process.rlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
