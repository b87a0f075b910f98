"""The shard's measurements, on clocks that the tests set."""

import asyncio
import time
import types

import numpy as np
import pytest

from replay_common.nests import infer
from replay_common.schema import Schema
from replay_common.steps import Steps
from replay_server import Table
from replay_server.config import spec_of
from replay_server.core.table import TableShard
from replay_server.monitoring.ages import Ages
from replay_server.monitoring.histogram import Histogram
from replay_server.monitoring.stats import priorities_of
from replay_server.shard import waiting
from replay_server.shard.waiting import Waiting


def table_shard(**options):
    table = TableShard(spec_of(Table("t", **options), 3), 1, 2**30, np.random.default_rng(0))
    table.keys.begin(0, 0, 12_345)
    return table


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(waiting, "time", clock)
    return clock


def test_a_value_on_a_bound_falls_below_it_however_it_is_added():
    one_by_one, at_once = Histogram([1, 2]), Histogram([1, 2])
    values = np.array([0, 1, 1.5, 2, 2.5])
    for value in values:
        one_by_one.add(value)
    at_once.add_all(values, np.ones(5))
    assert one_by_one.message() == at_once.message()
    assert (at_once.message().counts, at_once.message().sum) == ([2, 2, 1], 7)


def test_waits_that_overlap_count_once(clock):
    waiters = waiting.Waiters()
    with waiters.waiting():
        clock.now += 1
        with waiters.waiting():
            clock.now += 2
            assert (waiters.count, waiters.seconds) == (2, 3)
    clock.now += 50
    assert (waiters.count, waiters.seconds) == (0, 3)


@pytest.mark.parametrize(("gap", "drawn", "waited"), [(0.02, 0, 0.02), (0.02, 1, 0), (5, 0, 0)])
def test_a_learner_that_is_woken_in_vain_has_not_stopped_waiting(clock, gap, drawn, waited):
    async def wait_twice():
        waits = Waiting(table := table_shard())
        await waits.wait_for_change(waits.version - 1, True, "")
        clock.now += gap
        table.count_sampled(drawn)
        await waits.wait_for_change(waits.version - 1, True, "")
        return waits.learners.seconds

    assert asyncio.run(wait_twice()) == pytest.approx(waited)


def test_ages_stay_true_long_after_most_arrivals_are_forgotten():
    table, rng = table_shard(), np.random.default_rng(1)
    ages = Ages(table)
    arrivals = time.time() + np.cumsum(rng.exponential(0.05, 60_000))
    arrivals[20_000:] += 3000  # the actors paused
    for request, arrival in enumerate(arrivals.tolist()):
        ages.arrived(10 * request, arrival)
    now = arrivals[-1] + 0.001

    for behind in np.geomspace(1, 600_000, 200).astype(int):
        before, position = ages.message().sum, 600_000 - behind
        ages.drew(table.keys.of(np.array([position])), now)
        assert ages.message().sum - before == pytest.approx(
            now - arrivals[position // 10], rel=0.05
        )


def test_a_few_draws_stand_for_a_large_batch():
    table = table_shard()
    ages, start = Ages(table), time.time()
    ages.arrived(0, start)
    ages.arrived(100, start + 30)
    for _ in range(300):
        ages.drew(table.keys.of(np.tile([5, 105], 500)), start + 33)
    ages.drew(table.keys.of(np.array([5])), start + 33)
    message = ages.message()
    counts = {bound: n for bound, n in zip(message.bounds, message.counts, strict=False) if n}
    assert counts == {5: 150_000, 50: 150_001}


def test_priorities_of_a_large_table_are_judged_by_steps_from_all_over_it():
    table = table_shard(kind="prioritized", capacity=300_000)
    table.set_schema(Schema({"item": infer(np.uint8(0), "item")}))
    for priorities in ([700] * 60_000, [1] * 25_000, [0.003, 40, 40] * 25_000):
        rows = np.zeros((len(priorities), 1), np.uint8)
        table.append(Steps(len(rows), [], [rows], priorities=np.array(priorities, float)))
    message = priorities_of(table, np.random.default_rng(2))
    counts = {bound: n for bound, n in zip(message.bounds, message.counts, strict=False) if n}
    assert counts == pytest.approx({0.005: 25_000, 1: 25_000, 50: 50_000}, rel=0.1)
