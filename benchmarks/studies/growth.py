"""What happens with more shards, actors and steps, larger items, and mixed traffic."""

import dataclasses
import itertools
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.checks import check_count, check_equal
from benchmarks.contenders.ours import TABLE, Ours
from benchmarks.markdown import figure, table
from benchmarks.meter import Meter, Span
from benchmarks.race import Result, race
from benchmarks.studies import Part
from benchmarks.studies.load import MAX_PROCESSES, actors_writing, after, sample_waits
from benchmarks.tapes import vector_tape
from benchmarks.targets import Target
from benchmarks.trial import Entry
from benchmarks.workloads import WORKLOADS
from replay_client import Actor, Learner
from replay_server import Server, Table

SHARDS = (1, 2, 4, 8)
PROJECTED_SHARDS = (16, 64)
COSTS = ("Items a second", "Client µs an item", "Server µs an item")
DRAWS, WRITES = WORKLOADS["vector-prioritized"], WORKLOADS["vector-batches"]
ROUNDS, SECONDS = 3, 0.75


def run() -> Iterator[Part]:
    by_shards = {}
    for workload in (DRAWS, WRITES):
        entries = [Entry("ours", workload, 10**6, {"shards": count}) for count in SHARDS]
        by_shards[workload] = race(entries, ROUNDS, SECONDS)
        yield f"### Shards: {workload.title}\n\n{_shards_table(by_shards[workload])}"
    by_size = race([Entry("ours", DRAWS, 10**power) for power in (5, 6, 7)], ROUNDS, SECONDS)
    rows = ([f"{result.entry.steps:,}", *_costs(result)] for result in by_size)
    yield f"### Steps: {DRAWS.title}\n\n{table(['Steps', *COSTS], rows)}"
    by_actors = dict(_actors())
    rows = ([str(actors), *_costs(span)] for actors, span in by_actors.items())
    yield (
        f"### Actors: {WORKLOADS['vector-steps'].title}\n\n"
        f"Actors are threads within at most {MAX_PROCESSES} processes, each with its own client. "
        f"Every step is accounted for.\n\n{table(['Actors', *COSTS], rows)}"
    )
    header = ["Bytes an item", "Job", "MB a second", *COSTS]
    sizes = itertools.chain.from_iterable(_item_size(10**power) for power in range(2, 8))
    yield f"### Items that don't compress\n\n{table(header, sizes)}"
    header = ["Actors", "Steps written a second", "Median ms", "99th percentile ms"]
    yield (
        "### Reading while writing\n\nBlocking prioritized draws of 256, each with an update, "
        f"while actors write step by step.\n\n{table(header, _reading_while_writing())}"
    )
    yield "### Targets\n"
    yield list(_targets(by_shards[DRAWS], by_actors))


def _targets(by_shards: list[Result], by_actors: dict[int, Span]) -> Iterator[Target]:
    cost = by_shards[-1].client_us / by_shards[0].client_us
    what = "A learner's CPU time an item, 8 shards over 1"
    yield Target(what, figure(cost), "at most 3", cost <= 3)
    for what, kept, least in (
        ("Rate of draws, 8 shards over 1", by_shards[-1].rate / by_shards[0].rate, 0.6),
        ("Rate of writes, 256 actors over 1", by_actors[256].rate / by_actors[1].rate, 0.5),
    ):
        yield Target(what, figure(kept), f"at least {least}", kept >= least)


def _costs(measured: Result | Span) -> list[str]:
    return [figure(measured.rate), figure(measured.client_us), figure(measured.server_us)]


def _shards_table(results: list[Result]) -> str:
    rows = [
        [str(count), *_costs(result), figure(1e6 * count / result.server_us)]
        for count, result in zip(SHARDS, results, strict=True)
    ]
    client = _straight_line([result.client_us for result in results])
    server = _straight_line([result.server_us for result in results])
    for count in PROJECTED_SHARDS:
        figures = client(count), server(count), 1e6 * count / server(count)
        rows.append([f"{count} (projection)", "", *map(figure, figures)])
    return table(["Shards", *COSTS, "Items a second, given a core a shard (projection)"], rows) + (
        "\nServer time is summed over the shards. The projected rows extend a straight line "
        "through the measured CPU times, and the last column assumes enough clients.\n"
    )


def _straight_line(costs: list[float]) -> np.poly1d:
    """Cost by shard count. It is level if noise would have it fall."""
    slope, intercept = np.polyfit(SHARDS, costs, 1)
    return np.poly1d([slope, intercept] if slope > 0 else [np.mean(costs)])


def _actors() -> Iterator[tuple[int, Span]]:
    # Short episodes let hundreds of threads stop soon after they are told to.
    ours = Ours(WORKLOADS["vector-steps"], vector_tape(episodes=5, length=200), 10**6)
    with ours.resources:
        meter = Meter()
        for actors in (1, 4, 16, 64, 256):
            with actors_writing(ours, actors) as load:
                start = time.monotonic()
                meter.restart()
                time.sleep(2)
            span = dataclasses.replace(
                meter.read(load.steps), seconds=load.finished - start, client_cpu=load.cpu
            )
            yield actors, span


def _item_size(size: int) -> list[list[str]]:
    count = min(256, max(1, 4_000_000 // size))  # items a call
    items = np.random.default_rng(0).integers(256, size=(max(count, 4), size), dtype=np.uint8)
    items[:, 0] = np.arange(len(items))
    parts = itertools.cycle(np.split(items, len(items) // count))
    with (
        Server([Table(TABLE, capacity=min(10**6, 200_000_000 // size))]) as server,
        Actor(server.address) as actor,
        Learner(server.address) as learner,
    ):

        def write() -> int:
            actor.insert_batch(TABLE, {"bytes": next(parts)})
            return count

        meter = Meter()
        warm_up = meter.time(write, actor.flush, 0.5)
        writing = meter.time(write, actor.flush, 1)
        check_count(warm_up.items + writing.items, actor.info(TABLE).inserted)
        batches = iter(learner.batches(TABLE, count))
        drawn = next(batches).data
        check_equal(drawn, {"bytes": items[drawn["bytes"][:, 0]]})
        for seconds in (0.25, 1):  # the first uses up what was prefetched
            drawing = meter.time(lambda: len(next(batches).keys), learner.flush, seconds)
    return [
        [f"{size:,}", f"{job}, {count} a call", figure(span.rate * size / 1e6), *_costs(span)]
        for job, span in (("write", writing), ("draw", drawing))
    ]


def _reading_while_writing() -> Iterator[list[str]]:
    ours = Ours(DRAWS, vector_tape(), 10**6)
    with ours.resources:
        ours.fill()
        ours.learner.sample(TABLE, 1)  # a view's first draw builds its index
        for actors in (0, 1, 4):
            rate = 0.0
            if actors:
                with actors_writing(ours, actors) as load:
                    start, waits = time.monotonic(), sample_waits(ours, until=after(2))
                rate = load.steps / (load.finished - start)
            else:
                waits = sample_waits(ours, until=after(2))
            yield [str(actors), figure(rate), *map(figure, np.percentile(waits, [50, 99]))]
