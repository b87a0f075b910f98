"""`replay-server bench`. Its figures are checked for sense, never for speed."""

import re

import pytest

from replay_client import Actor
from replay_server import Server, Table
from tests.support import assert_names, episode
from tests.support.command import output, refusal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    tables = [Table("bench", "prioritized"), Table("mine"), Table("paced", samples_per_insert=4)]
    tables += [Table("rows", ragged=["obs"]), Table("camera", jpeg=["obs"]), Table("work", "queue")]
    with Server(tables, shards=2) as server:
        yield server


def rates(text):
    rows = re.findall(r"^(?:write|draw)[a-z ]+([\d,]+)", text, re.MULTILINE)
    return [int(each.replace(",", "")) for each in rows]


def test_it_measures_a_running_server(server):
    text = output("bench", "--address", server.address, "--seconds", 0.05, "--clients", 2)
    assert len(rates(text)) == 4 and min(rates(text)) > 0
    with Actor(server.address) as actor:
        info = actor.info("bench")
    assert info.sampled > 0
    assert_names(text, "Shards: 2", info.size)


def test_it_starts_a_server_of_its_own():
    text = output("bench", "--seconds", 0.05, "--obs-bytes", 10**6, "--batch-size", 4)
    assert len(rates(text)) == 4


def test_it_leaves_other_data_alone(server):
    with Actor(server.address) as actor:
        actor.insert_episode("mine", episode(0, 3))
        actor.flush()
        assert_names(refusal("bench", "--address", server.address, "--table", "mine"), "obs")
        assert actor.info("mine").inserted == 3


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("none", "--table"),
        ("paced", "samples_per_insert"),
        ("rows", "ragged"),
        ("camera", "jpeg"),
        ("work", "is a queue"),
    ],
)
def test_a_table_that_cannot_be_measured_is_refused(server, table, cause):
    assert cause in refusal("bench", "--address", server.address, "--table", table)
