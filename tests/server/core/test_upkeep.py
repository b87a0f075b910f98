"""What a table keeps beside its steps stays in proportion."""

import dataclasses
import tracemalloc

import numpy as np

from replay_client import Sequences
from replay_common.nests import infer
from replay_common.schema import Schema
from replay_common.steps import RUN, Steps
from replay_server.core.store import links
from replay_server.core.store.links import reach
from tests.server.core.columns import insert_steps, table_shard, table_spec


def table_of(kind, obs_fields):
    parts = {"obs": [np.uint8(0)] * obs_fields, "action": np.uint8(0), "reward": np.float32(0)}
    schema = Schema({name: infer(value, name) for name, value in parts.items()})
    return table_shard(table_spec(kind, 10_000), schema)


def step_all(table, episodes, number, width=1):
    runs = np.zeros(episodes, RUN)
    runs["episode"], runs["start"], runs["length"] = np.arange(episodes), number, 1
    obs = [np.zeros((2 * episodes, width), np.uint8)] * table.schema.obs_fields
    rest = [np.zeros((episodes, size), np.uint8) for size in (1, 4)]
    insert_steps(table, Steps(episodes, obs, rest, runs))


def test_open_episodes_of_many_fields_take_about_the_bytes_that_they_count():
    table = table_of("episodic", obs_fields=100)
    tracemalloc.start()
    for number in range(5):
        step_all(table, 200, number)
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.5 < taken / table.bytes < 1.25


def test_so_do_open_episodes_of_large_plain_frames_that_come_one_by_one():
    parts = {"obs": np.zeros(30_000, np.uint8), "action": np.uint8(0), "reward": np.float32(0)}
    spec = dataclasses.replace(table_spec("episodic", 10_000), compression="none")
    table = table_shard(spec, Schema({name: infer(value, name) for name, value in parts.items()}))
    tracemalloc.start()
    for number in range(40):
        step_all(table, 4, number, width=30_000)
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.95 < taken / table.bytes < 1.05
    assert table.bytes < 1.15 * 40 * 4 * 30_000


def test_open_episodes_that_arrive_step_by_step_take_little_more_than_their_steps():
    table = table_of("episodic", obs_fields=1)
    step_all(table, 100, 0)
    at_first = table.bytes
    for number in range(1, 30):
        step_all(table, 100, number)
    assert table.bytes - at_first == 29 * 100 * (1 + 1 + 4)


def test_inserts_follow_no_links_for_the_views_in_use(monkeypatch):
    table, walks = table_of("uniform", obs_fields=1), []
    window = Sequences(10, past=5, pad=False).window
    table.indexes.get(window)
    monkeypatch.setattr(links, "reach", lambda *given: walks.append(given) or reach(*given))
    for number in range(130):  # 100 episodes, of which the table holds 100 steps each
        step_all(table, 100, number)
    assert not walks
    assert table.indexes.get(window).urn.total == 100 * (100 - 14)
    walks.clear()
    for number in range(130, 133):
        step_all(table, 100, number)
    assert table.indexes.get(window).urn.total == 100 * (100 - 14)
    assert len(walks) == 2  # from the new starts, and from the old ends
