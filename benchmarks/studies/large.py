"""Draws of 100 kB items that don't compress, 256 a batch, each way in a process of its own."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

from benchmarks.checks import check_equal
from benchmarks.markdown import figure, table
from benchmarks.meter import Meter
from benchmarks.peers import released_python
from benchmarks.race import OURS
from benchmarks.studies import Part
from benchmarks.targets import Target
from replay_client import Actor, Learner
from replay_server import Server, Table
from scripts.released import COMMIT, ROOT

ITEMS, ITEM_BYTES, BATCH = 2_000, 100_000, 256
ROUNDS, SECONDS = 3, 1.0
TAKE, LOCAL, GRPC, RELEASED = "`np.take`", "Shared memory", "gRPC", f"gRPC at {COMMIT}"


def run() -> Iterator[Part]:
    pythons = {
        TAKE: OURS["ours"],
        LOCAL: OURS["ours"],
        GRPC: OURS["remote"],
        RELEASED: released_python(),
    }
    rounds: dict[str, list[list[float]]] = {name: [] for name in pythons}
    for _ in range(ROUNDS):
        for name, python in pythons.items():
            command = [*python, "-m", __name__, "take" if name == TAKE else "draw"]
            rounds[name].append(json.loads(subprocess.check_output(command, cwd=ROOT)))
    medians = {
        name: list(map(statistics.median, zip(*each, strict=True))) for name, each in rounds.items()
    }
    rows = (
        [name, figure(rate * ITEM_BYTES / 1e9), *map(figure, costs)]
        for name, (rate, *costs) in medians.items()
    )
    yield table(["By", "GB a second", "Client µs an item", "Server µs an item"], rows)
    targets = []
    for ours, theirs, least in (LOCAL, TAKE, 0.5), (GRPC, RELEASED, 1.5):
        ratio = medians[ours][0] / medians[theirs][0]
        targets.append(
            Target(f"{ours} over {theirs}", figure(ratio), f"at least {least}", ratio >= least)
        )
    yield targets


def _measure(job: str) -> list[float]:
    """Items a second, and the client's and the server's µs for each."""
    rng = np.random.default_rng(0)
    items = rng.integers(256, size=(ITEMS, ITEM_BYTES), dtype=np.uint8)
    if job == "take":
        for seconds in 0.25, SECONDS:
            span = Meter().time(
                lambda: len(np.take(items, rng.integers(ITEMS, size=BATCH), axis=0)),
                lambda: None,
                seconds,
            )
        return [span.rate, span.client_us, 0]
    with (
        Server([Table("t", capacity=ITEMS)]) as server,
        Actor(server.address) as actor,
        Learner(server.address) as learner,
    ):
        for part in np.array_split(np.arange(ITEMS), 20):
            actor.insert_batch("t", {"row": part, "bytes": items[part]})
        actor.flush()
        batches = iter(learner.batches("t", BATCH))
        for seconds in 0.5, SECONDS:  # The first uses up what was prefetched.
            span = Meter().time(lambda: len(next(batches).keys), learner.flush, seconds)
        drawn = next(batches).data
        check_equal(drawn, {"row": drawn["row"], "bytes": items[drawn["row"]]})
    return [span.rate, span.client_us, span.server_us]


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
