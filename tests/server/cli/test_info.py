"""`replay-server info`."""

import json

import numpy as np
import pytest

from replay_client import Actor, Learner
from replay_server import Server, Table
from replay_server.tools.terminal import print_grid
from tests.support.command import output, refusal
from tests.support.ports import free_port

MARKUP = "[red]x[:smile:]"


@pytest.fixture(scope="module")
def address():
    tables = [Table("replay", "prioritized", 2_000), Table(MARKUP, "episodic", 10)]
    with Server(tables, shards=2) as server:
        with Actor(server.address) as actor:
            actor.insert_batch("replay", np.arange(1_200))
        with Learner(server.address) as learner:
            learner.sample("replay", 64)
        yield server.address


def test_json_has_the_counters_of_tables_and_shards(address):
    replay, other = json.loads(output("info", "--json", REPLAY_ADDRESS=address))["tables"]
    expected = {"name": "replay", "kind": "prioritized", "size": 1_200, "sampled": 64}
    assert {key: replay[key] for key in expected} == expected
    assert [(shard["up"], shard["size"]) for shard in replay["shards"]] == [(True, 600)] * 2
    assert other["name"] == MARKUP


def test_the_grid_is_whole_and_plain_in_a_narrow_terminal(address):
    lines = output("info", "--address", address, COLUMNS=30).splitlines()
    heading, replay, first_shard, _, other, *_ = map(str.split, lines)
    assert heading[:4] == ["table", "kind", "size", "capacity"]
    assert replay[:4] == ["replay", "prioritized", "1,200", "2,000"]
    assert first_shard[:5] == ["shard", "0", address, "600", "1,000"]
    assert other[:2] == [MARKUP, "episodic"]


def test_control_characters_are_spelt_out(capsys):
    print_grid(["name"], [], [["a\x1b[2J\nb\u202e"]])
    assert capsys.readouterr().out.split() == ["name", r"a\x1b[2J\nb\u202e"]


def test_a_server_that_is_not_there_is_named():
    address = f"127.0.0.1:{free_port()}"
    assert address in refusal("info", "--address", address, "--timeout", 0.2)
