"""What `info`, `top`, `peek` and the metrics tell of queues."""

import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from replay_client import Actor, InvalidInputError, Learner, UnavailableError
from replay_server import Server, Table
from replay_server.cli import make_app
from replay_server.tools.peek import queues
from tests.server.tools.test_top import row, text_of, watching
from tests.support import ROOT, PeerCluster, assert_names, eventually, free_ports, raises_naming
from tests.support.monitoring import ODD_NAME, ODD_NAME_SHOWN, fetch, scrape
from tests.support.pipeline import pipeline, stalled, waiting

HOME = 1  # of "work", among two shards
HUNG = "Workers at stage 'score' of queue 'work' are the bottleneck"


@pytest.fixture(scope="module")
def ports():
    return free_ports(2)


@pytest.fixture(scope="module")
def address(ports):
    tables = [pipeline(), pipeline(ODD_NAME, ["a", ODD_NAME, "c"]), Table("replay")]
    tables += [pipeline(name) for name in ("deserted", "empty", "stuck")]
    tables += [Table("full", "queue", 2), Table("frames", "queue", jpeg=["camera"])]
    with (
        Server(tables, shards=2, metrics_port=ports[0]) as server,
        stalled(server.address),
        stalled(server.address, ODD_NAME),
    ):
        yield server.address


def command(address, *args):
    arguments = [*map(str, args), "--address", address]
    done = CliRunner().invoke(make_app(False), arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def top(address, width=400):
    with watching(address) as watcher:
        return text_of(watcher.poll(), width)


def stages_in(text):
    return re.findall(r"^work +(\w+) +(\d+) +(\d+) +[\d.]+ \w+ +(-|[\d.]+ \w+) +(\d)", text, re.M)


@pytest.mark.parametrize(
    "show", [top, lambda address: command(address, "info")], ids=["top", "info"]
)
def test_a_stalled_pipeline_explains_itself(address, show):
    text = show(address)
    counts = [(name, ready, held, age != "-", n) for name, ready, held, age, n in stages_in(text)]
    assert counts == [
        ("generate", "11", "0", False, "1"),
        ("score", "3", "2", True, "0"),
        ("train", "1", "0", False, "1"),
    ]
    assert_names(text, HUNG, "max_started=6", "a take needs 4")
    totals = row(text, "work")
    assert [totals[n] for n in ("shard", "input", "dropped", "redelivered")] == [
        "1",
        "open",
        "2",
        "3",
    ]
    assert "ratio" not in totals and "evicted" not in totals
    assert row(text, "replay")["kind"] == "uniform"
    assert "\x1b" not in text and text.count(ODD_NAME_SHOWN) >= 5  # the queue, and its stages


def test_a_narrow_top_keeps_what_is_ready_and_leased(address):
    text = top(address, 44)
    assert re.search(r"^work +score +3 +2\b", text, re.M)
    assert max(map(len, text.splitlines())) <= 44


def test_json_has_the_stages(address):
    work = json.loads(command(address, "info", "--json"))["tables"][0]
    assert (work["finished"], work["dropped"], work["redelivered"]) == (1, 2, 3)
    assert list(work["stages"]) == ["generate", "score", "train"]
    score = work["stages"]["score"]
    assert (score["ready"], score["leased"]) == (3, 2)
    assert score["oldest"] >= score["oldest_lease"] > 0


@pytest.mark.parametrize(
    ("queue", "moved", "stage", "groups", "verdict"),
    [
        ("deserted", 2, "train", 1, "Nobody is taking from stage 'score' of queue 'deserted'"),
        ("empty", 0, "train", 1, "Queue 'empty' waits for input"),
        ("stuck", 3, "score", 4, "Queue 'stuck' is stuck"),
    ],
)
def test_the_cause_of_a_wait_is_named(address, queue, moved, stage, groups, verdict):
    with Actor(address) as actor:
        if moved:
            actor.insert_batch(queue, np.arange(20))
            actor.take(queue, moved, stage="generate", at_least=moved).ack()
        with (
            waiting(address, lambda a: a.take(queue, groups, stage=stage, at_least=groups)),
            waiting(address, lambda a: a.take(queue, 6, stage="generate", at_least=6)),
        ):
            eventually(lambda: len(actor.info(queue).waiting) == 2)
            assert verdict in command(address, "info")
            assert verdict in top(address)


def test_inserts_that_wait_for_room_are_explained(address):
    with Actor(address) as actor:
        actor.insert_batch("full", np.arange(3))
        eventually(lambda: actor.info("full").waiting)
        texts = top(address), command(address, "info")
        actor.take("full").ack()
    for text in texts:
        assert_names(text, "Nobody is taking from queue 'full'", "queue 'full' is full")


def test_metrics_come_from_the_shard_that_holds_the_queue(address, ports):
    assert scrape(ports[1 - HOME], "work") == {}
    figures = scrape(ports[HOME], "work")
    assert {n: v for n, v in figures.items() if n.startswith("queue_")} == {
        "queue_rows": 23,
        "queue_capacity_rows": 100,
        "queue_inserted_rows_total": 20,
        "queue_finished_groups_total": 1,
        "queue_dropped_groups_total": 2,
        "queue_redelivered_groups_total": 3,
        "queue_ended": 0,
    }
    others = {name for name in figures if not name.startswith(("queue_", "stage_"))}
    assert others == {"memory_bytes", "memory_limit_bytes", "waiting_calls", "wait_seconds_total"}
    assert scrape(ports[HOME], "work", side="worker")["waiting_calls"] == 2
    score, train = (scrape(ports[HOME], "work", stage=stage) for stage in ("score", "train"))
    assert score.pop("stage_oldest_seconds") >= score.pop("stage_oldest_lease_seconds") > 0
    assert score == {"stage_ready_groups": 3, "stage_leased_groups": 2, "stage_waiting_takes": 0}
    assert (train["stage_waiting_takes"], train["stage_oldest_lease_seconds"]) == (1, 0)
    odd = [scrape(port, ODD_NAME, stage=ODD_NAME).get("stage_ready_groups") for port in ports]
    assert set(odd) == {3, None}


def test_the_manuals_alerts_name_metrics_that_a_queue_has(address, ports):
    manual = (ROOT / "docs/tools.md").read_text(encoding="utf-8")
    names = re.findall(r"replay_\w+", " ".join(re.findall(r"expr: .*", manual)))
    served = fetch(ports[HOME])
    assert names and all(f"\n{name}{{" in served for name in names)


def test_peek_shows_each_stage_and_takes_nothing(address):
    def counts():
        info = learner.info("work")
        return info.sampled, info.redelivered, [(s.ready, s.leased) for s in info.stages.values()]

    with Learner(address) as learner:
        before, text = counts(), command(address, "peek", "work")
        assert counts() == before
    heading, generate, score, train = text.split("\n\n")
    assert "17 groups of 23 rows" in heading
    assert re.findall(r"= '.*2 \+ (\d+)", generate) == ["9", "10", "11"]
    assert_names(score, "3 ready, 2 leased", "1 to 10 entries")  # the leased ones too
    assert re.search(r"^\d+ +2 +7 +0 +item\['tokens'\] = \[0\]", score, re.M)
    assert "reward" not in score and "item['reward'] = 0.5" in train
    assert "\x1b" not in text + command(address, "peek", ODD_NAME)


def test_peek_reads_the_first_groups_unless_it_is_asked_for_all(address, monkeypatch):
    monkeypatch.setattr(queues, "_MOST_GROUPS", 5)
    assert "no group has reached it" in command(address, "peek", "frames")
    frames = np.arange(8, dtype=np.uint8)[:, None, None] * np.ones((64, 64), np.uint8)
    with Actor(address) as actor:
        actor.insert_batch("frames", {"board": frames, "camera": frames, "text": ["a"] * 8})
        actor.flush()
        some, whole = (command(address, "peek", "frames", *flag) for flag in ([], ["--all"]))
        actor.take("frames", 8).ack()
    assert "From the first 5 groups" in some and "From the first" not in whole
    assert [re.search(r"\(64, 64\) +0 +(\d)", text)[1] for text in (some, whole)] == ["4", "7"]
    drained = command(address, "peek", "frames")
    assert "item['text']" in drained and "on average" not in drained
    with raises_naming(InvalidInputError, "--gif", "is a queue"):
        command(address, "peek", "frames", "--gif", "never.gif")


@pytest.mark.slow
def test_a_queue_whose_shard_is_down_is_not_shown_as_empty(tmp_path):
    with PeerCluster({"work": {"kind": "queue"}}, tmp_path, shards=2) as cluster:
        address, said = cluster.addresses[1 - HOME], "lives on shard 1, which is down"
        with watching(address) as watcher:
            cluster.kill(HOME)
            assert said in text_of(watcher.poll())
        assert said in command(address, "info")
        with pytest.raises(UnavailableError, match=said):
            command(address, "peek", "work")
        with pytest.raises(UnavailableError, match=r"shard 1.*\nNothing was exported"):
            command(address, "export", "work", tmp_path / "work.npz", "--timeout", 1)
