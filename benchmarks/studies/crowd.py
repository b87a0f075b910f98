"""Whether a shard stays responsive with a thousand actors connected, half of them held back."""

import multiprocessing
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing.synchronize import Barrier
from typing import Any

import grpc
import numpy as np

from benchmarks.checks import check_count
from benchmarks.markdown import figure
from benchmarks.meter import Meter
from benchmarks.studies import Part
from benchmarks.tapes import Array
from benchmarks.targets import Target
from replay_client import Actor, Learner
from replay_server import Server, Table
from replay_server.rpc.standard import HEALTH

PROCESSES = 4
TABLES = [Table("free"), Table("held", samples_per_insert=1, tolerance=1)]

_together: Barrier


def run(actors: int = 1000) -> Iterator[Part]:
    yield list(_crowd(actors))


def _crowd(actors: int) -> Iterator[Target]:
    context = multiprocessing.get_context("spawn")
    together = context.Barrier(PROCESSES + 1, timeout=300)
    with Server(TABLES) as server, Learner(server.address) as learner:
        meter, waiting = Meter(), f"{actors // 2:,} actors are waiting"
        with Actor(server.address) as actor:  # takes up the tolerance
            actor.insert_batch("held", np.zeros(3))
        with ProcessPoolExecutor(PROCESSES, context, _share, (together,)) as pool:
            crowds = [
                pool.submit(_stand_by, server.address, actors // PROCESSES)
                for _ in range(PROCESSES)
            ]
            together.wait()
            deadline = time.monotonic() + 60
            while not any(line.startswith(waiting) for line in learner.info("held").waiting):
                if time.monotonic() > deadline:
                    raise RuntimeError(f"expected to see that {waiting}")
                time.sleep(0.1)
            checks, newcomer = (
                _health_checks(server.address, seconds=actors / 50),
                _newcomer(server),
            )
            megabytes = meter.resident_bytes() / 1e6
            together.wait()
            while learner.info("held").inserted < 3 + actors // 2:
                learner.sample("held", 1)
            for crowd in crowds:
                crowd.result()
        check_count(actors // 2 + 1, learner.info("free").inserted)
        check_count(actors // 2 + 3, learner.info("held").inserted)
    yield Target(
        f"Longest health check, with {actors:,} actors connected and {actors // 2:,} waiting",
        f"{figure(checks.max())} ms (median {figure(np.median(checks))}, of {len(checks):,}); "
        f"the shard takes {figure(megabytes)} MB",
        "under 100 ms",
        checks.max() < 100,
    )
    yield Target(
        "A newcomer connects, writes and draws",
        f"{figure(newcomer)} ms",
        "under 1 s",
        newcomer < 1e3,
    )


def _health_checks(address: str, seconds: float) -> Array:
    """Milliseconds. Each makes a new connection, as a probe does."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    waits, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        start = time.perf_counter()
        with grpc.insecure_channel(address, options) as channel:
            check: Any = channel.unary_unary(f"/{HEALTH}/Check")
            check(b"", timeout=10)
        waits.append(1e3 * (time.perf_counter() - start))
        time.sleep(0.02)
    return np.array(waits)


def _newcomer(server: Server) -> float:
    start = time.perf_counter()
    with Actor(server.address) as actor, Learner(server.address) as learner:
        actor.insert("free", 0.0)
        actor.flush()
        learner.sample("free", 256)
        return 1e3 * (time.perf_counter() - start)


def _share(together: Barrier) -> None:
    global _together
    _together = together


def _stand_by(address: str, count: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, most), most))
    with ExitStack() as stack:
        for number in range(count):
            stack.enter_context(Actor(address)).insert(TABLES[number % 2].name, 0.0)
        _together.wait()
        _together.wait()
