"""Streams, offsets and mixtures beside the nearest other view, and what views cost inserts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.checks import check_equal
from benchmarks.markdown import figure
from benchmarks.studies import Part
from benchmarks.studies.racing import BATCH, FULL, Bench, Scale, Turn, ratio, serving, spans_table
from benchmarks.tapes import Array
from benchmarks.targets import Target
from replay_client import Offsets, Sequences, Streams, Transitions
from replay_server import Table

EPISODE, WINDOW, CHUNK = 200, 64, 16  # steps
WINDOWS = 16  # in a batch
CHUNKS = Offsets({"obs": [-1, 0], "action": range(CHUNK)})
LONG_VIEW = 4_096
MOST_MOVED = 1.05  # bytes over the network, for each that a batch has


class Workload(NamedTuple):
    title: str
    shape: tuple[int, ...]
    dtype: str
    episodes: int  # for each of the scale's batches
    prefetch: int  # 0 for blocking calls


WORKLOADS = (
    Workload("vectors", (17,), "float32", 16, prefetch=16),
    Workload("vectors, by blocking calls", (17,), "float32", 16, prefetch=0),
    Workload("pictures", (64, 64, 3), "uint8", 1, prefetch=4),
)


def run(scale: Scale = FULL) -> Iterator[Part]:
    for workload in WORKLOADS:
        yield from _draws(workload, scale)
    yield from _bytes_moved(scale)
    yield from _inserts(scale)


def _draws(work: Workload, scale: Scale) -> Iterator[Part]:
    with serving([Table("one"), Table("other")], scale) as bench:
        for table in "one", "other":
            obs = _fill(bench, table, scale.batches * work.episodes, work.shape, work.dtype)

        def drawing(table: Any, size: int, view: Any) -> Turn:
            if work.prefetch:
                return bench.drawing(table, size, view=view, prefetch=work.prefetch)
            return bench.repeating(lambda: len(bench.learner.sample(table, size, view=view).keys))

        races = {
            f"Streams({WINDOW})": {
                "streams": drawing("one", WINDOWS, Streams(WINDOW)),
                "sequences": drawing("one", WINDOWS, Sequences(WINDOW, pad=True)),
            },
            f"Offsets with a chunk of {CHUNK}": {
                "offsets": drawing("one", BATCH, CHUNKS),
                "transitions": drawing("one", BATCH, Transitions()),
            },
            "A mixture of two tables": {
                "mixture": drawing({"one": 0.5, "other": 0.5}, BATCH, Transitions()),
                "one table": drawing("one", BATCH, Transitions()),
            },
        }
        for title, turns in races.items():
            yield spans_table(f"{title}: {work.title}", spans := bench.race(turns))
            yield [ratio(f"{title}, over {list(turns)[1]}: {work.title}", spans, least=0.7)]
        data = bench.learner.sample("one", BATCH, view=CHUNKS).data
        episode, step = data["action"][:, 0, :2].astype(int).T
        history = obs[episode[:, None], np.maximum(step[:, None] + [-1, 0], 0)]
        check_equal(data, {"obs": history})
        data = bench.learner.sample("one", WINDOWS, view=Streams(WINDOW)).data
        episode, step = data["action"][~data["is_last"]][:, :2].astype(int).T
        check_equal({"obs": data["obs"][~data["is_last"]]}, {"obs": obs[episode, step]})


def _bytes_moved(scale: Scale) -> Iterator[Part]:
    """All that crosses the loopback interface counts, so nothing else may be using it."""
    with serving([Table("robot")], scale, "grpc") as bench:  # Shared memory would go uncounted.
        _fill(bench, "robot", scale.batches // 4, (128, 128, 3), "uint8")
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_recv
        data = bench.learner.sample("robot", BATCH, view=CHUNKS).data
        moved = psutil.net_io_counters(pernic=True)["lo"].bytes_recv - before
    size = data["obs"].nbytes + data["action"].nbytes
    what = f"Bytes moved for two pictures and {CHUNK} actions, over the bytes returned"
    measured = f"{figure(moved / size)} ({figure(moved / 1e6)} MB and {figure(size / 1e6)} MB)"
    yield [Target(what, measured, f"at most {MOST_MOVED}", moved <= MOST_MOVED * size)]


def _inserts(scale: Scale) -> Iterator[Part]:
    views = {"long": Sequences(LONG_VIEW, past=LONG_VIEW, pad=True), "plain": Transitions()}
    with serving([Table(name, capacity=4 * LONG_VIEW) for name in views], scale) as bench:

        def writing(name: str) -> Turn:
            writer, obs = bench.actor.writer(name), np.zeros(17, np.float32)
            writer.reset(obs)

            def write(steps: int = 1) -> int:
                for _ in range(steps):
                    writer.step(0, obs, 0.0, False, False)
                bench.actor.flush()
                return 1

            write(5 * LONG_VIEW)  # so that each request evicts too
            bench.learner.sample(name, 1, view=views[name])
            return bench.repeating(write)

        spans = bench.race({f"with a {name} view in use": writing(name) for name in views})
    yield spans_table("Insert requests of one step", spans)
    yield [ratio(f"Inserts under a view of {2 * LONG_VIEW:,} steps, over one of 1", spans, 0.8)]


def _fill(bench: Bench, table: str, episodes: int, shape: tuple[int, ...], dtype: str) -> Array:
    """Returns the observations, which are noise. An action starts with its episode and step."""
    random = np.random.default_rng(0)
    obs = random.integers(256, size=(episodes, EPISODE + 1, *shape), dtype=np.uint8).astype(dtype)
    action = random.random((EPISODE, 6), np.float32)
    action[:, 1] = np.arange(EPISODE)
    last = np.arange(EPISODE) == EPISODE - 1
    for number, each in enumerate(obs):
        action[:, 0] = number
        steps = {"obs": each, "action": action, "reward": action[:, 2]}
        bench.actor.insert_episode(
            table, {**steps, "terminated": last, "truncated": np.zeros_like(last)}
        )
    bench.actor.flush()
    return obs
