"""What a language model's weights cost a shard and an actor. It reads /proc, so it needs Linux."""

import itertools
import math
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.checks import check_count, check_equal
from benchmarks.markdown import figure, table
from benchmarks.meter import Meter
from benchmarks.studies import Part
from benchmarks.tapes import Array
from benchmarks.targets import Target
from replay_client import Actor, Learner, ReplayTimeoutError
from replay_client.transport.grpc import GrpcConnection
from replay_common.connection import Access
from replay_common.wire import replay_pb2 as pb
from replay_server import Server, Table

ROUNDS, CLIENTS = 10, 4
# Copies. gRPC's buffers add up to 0.4 of one at rest, and 0.8 while four learners publish.
AT_REST, AT_PEAK = 1.25, 3

Model = dict[str, Array]


class Shard:
    """A new server of one shard."""

    def __init__(self, address: str, pid: int) -> None:
        self.address, self._pid, self._meter = address, pid, Meter()

    def memory(self) -> Array:
        """Resident bytes: once it is idle, and at their highest so far."""
        self._meter.wait_until_idle()
        return np.array(_status(self._pid, "VmRSS", "VmHWM"))


def run(width: int = 576) -> Iterator[Part]:
    model = _model(width)
    size = _size(model)
    yield f"One copy is {figure(size / 1e6)} MB, and would be {_untied(model)} MB without its tie."
    with _serving() as shard:
        empty = shard.memory()[0]

    def judged(what: str, shard: Shard) -> Target:
        rest, peak = (shard.memory() - empty) / size
        measured = f"{rest:.2f} at rest, {peak:.2f} at the peak"
        wanted = f"under {AT_REST} and {AT_PEAK}"
        return Target(f"Copies: {what}", measured, wanted, rest < AT_REST and peak < AT_PEAK)

    targets = []
    for what, load in (
        (f"{ROUNDS} publishes, each fetched", _publish_and_fetch),
        (f"{CLIENTS} learners that publish at once", _publish_together),
        (f"{CLIENTS} stalled fetches, each of another version", _stall_fetches),
    ):
        with _serving() as shard:
            load(shard.address, model)
            targets.append(judged(what, shard))
    with tempfile.TemporaryDirectory() as folder:
        with _serving(folder) as shard:
            _publish_and_fetch(shard.address, model)
            targets.append(judged(f"{ROUNDS} publishes, each fetched, with `data_dir`", shard))
        with _serving(folder) as shard, Actor(shard.address) as actor:
            check_equal(actor.weights()[1], model)
            targets.append(judged("a restart from that, and a fetch", shard))
    yield targets
    with _serving() as shard:
        yield _calls(shard.address, model)


def _model(width: int) -> Model:
    """At a width of 576, the shapes of SmolLM2-135M, with two bytes for each number."""
    third, inner = width // 3, width * 8 // 3
    layer = {"q": width, "k": third, "v": third, "o": width, "gate": inner, "up": inner}
    layer |= {"down": inner, "norm": 1, "post_norm": 1}
    rows = {f"{number}.{name}": each for number in range(30) for name, each in layer.items()}
    random = np.random.default_rng(0)
    model = {
        name: random.integers(2**16, size=(each, width), dtype=np.uint16)
        for name, each in {"embedding": 49_152, **rows, "norm": 1}.items()
    }
    return model | {"head": model["embedding"]}


def _size(model: Model) -> int:
    return sum({id(array): array.nbytes for array in model.values()}.values())


def _untied(model: Model) -> str:
    return figure(sum(array.nbytes for array in model.values()) / 1e6)


@contextmanager
def _serving(data_dir: str | None = None) -> Iterator[Shard]:
    others = set(psutil.Process().children())
    with Server([Table("t")], data_dir=data_dir) as server:
        [process] = set(psutil.Process().children()) - others
        yield Shard(server.address, process.pid)


def _publish_and_fetch(address: str, model: Model) -> None:
    with Learner(address) as learner, Actor(address) as actor:
        for _ in range(ROUNDS):
            version = learner.publish(model)
            check_equal(actor.weights(newer_than=version - 1)[1], model)


def _publish_together(address: str, model: Model) -> None:
    def publish(_: int) -> None:
        with Learner(address) as learner:
            for _ in range(3):
                learner.publish(model)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(publish, range(CLIENTS)))
    with Actor(address) as actor:
        check_equal(actor.weights()[1], model)


def _stall_fetches(address: str, model: Model) -> None:
    """Each reads one piece, and the rest only after the last publish."""
    with Learner(address) as learner, ExitStack() as stack:
        fetches = []
        for _ in range(CLIENTS):
            learner.publish(model)
            shard = stack.enter_context(closing(GrpcConnection(address, Access(None, None, 60))))
            pieces = iter(shard.download("FetchWeights", pb.FetchWeightsRequest()))
            fetches.append(itertools.chain([next(pieces)], pieces))
        learner.publish(model)
        for fetch in fetches:
            check_count(_size(model), sum(len(piece.data) for piece in fetch))


def _calls(address: str, model: Model) -> str:
    def poll() -> None:
        with suppress(ReplayTimeoutError):
            actor.weights(newer_than=2**62, timeout=0)

    def own_bytes() -> int:
        return _status(psutil.Process().pid, "RssAnon")[0]

    with Learner(address) as learner, Actor(address) as actor:
        calls: dict[str, Callable[[], Any]] = {
            "`publish`": lambda: learner.publish(model),
            "`weights()` of a new version": actor.weights,
            "`weights()` with nothing new": actor.weights,
            "`weights(newer_than=version, timeout=0)` with nothing new": poll,
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _, (name, call) in itertools.product(range(ROUNDS), calls.items()):
            start = time.perf_counter()
            call()
            times[name].append(1000 * (time.perf_counter() - start))
        before = own_bytes()
        results = [actor.weights()[1] for _ in range(CLIENTS)]
        for result in results:
            check_equal(result, model)
        growth = math.ceil(max(own_bytes() - before, 0) / CLIENTS / 1e6)
    rows = [[name, f"{figure(statistics.median(each))} ms"] for name, each in times.items()]
    rows.append(
        ["An actor's memory for each further result that it keeps and only reads", f"{growth} MB"]
    )
    return table(["What", "Measured"], rows)


def _status(pid: int, *names: str) -> list[int]:
    text = Path(f"/proc/{pid}/status").read_text(encoding="utf-8")
    return [1024 * int(re.findall(rf"{name}:\s*(\d+) kB", text)[0]) for name in names]
