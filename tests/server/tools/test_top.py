"""`replay-server top`."""

import contextlib
import io
import os
import pty
import re
import signal
import subprocess

import numpy as np
import pytest
from rich.cells import cell_len
from rich.console import Console
from typer.testing import CliRunner

from replay_client import Actor, Learner
from replay_common.wire import replay_pb2 as pb
from replay_server import Server, Table
from replay_server.cli import make_app
from replay_server.config import spec_of
from replay_server.tools.top.screen import screen
from replay_server.tools.top.watcher import Reading, StatsSpan, Watcher
from tests.support import PATIENCE, PeerCluster, eventually, free_port
from tests.support.command import COMMAND, environment, output, refusal
from tests.support.monitoring import ODD_NAME, ODD_NAME_SHOWN


@pytest.fixture(scope="module")
def server():
    with Server([Table("frames", "prioritized", 1000), Table(ODD_NAME)], shards=2) as server:
        with Actor(server.address) as actor, Learner(server.address) as learner:
            actor.insert_batch("frames", np.zeros((400, 64, 64), np.uint8), [1, 1, 1, 4] * 100)
            actor.insert_batch(ODD_NAME, np.arange(10))
            actor.flush()
            learner.sample(ODD_NAME, 50)
        yield server


def text_of(reading, width=200, most_shards=8):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(screen(reading, [], width, most_shards))
    return console.file.getvalue()


def row(text, start):
    """The cells of the grid's row that starts so, by heading."""
    for block in text.split("\n\n"):
        headings, *rows = (re.split(r" {2,}", line.strip()) for line in block.splitlines())
        for cells in rows:
            if cells[0] == start:
                return dict(zip(headings, cells, strict=False))
    raise AssertionError(f"no row {start!r} in\n{text}")


def watching(address):
    return contextlib.closing(Watcher(Learner(address)))


def ten_seconds(*shards, down=0):
    """Each shard is its seconds of CPU, and what its table counted."""
    spans = {}
    for index, (cpu, counted) in enumerate(shards):
        before = pb.StatsResponse(uptime=5, tables=[pb.TableStats(name="t")])
        after = pb.StatsResponse(uptime=15, cpu_seconds=cpu, tables=[{"name": "t", **counted}])
        for answer in (before, after):
            answer.tables[0].ages.counts.append(0)
        spans[index] = StatsSpan(before, after)
    addresses = [f"host{index}:7531" for index in range(len(shards) + down)]
    return Reading({"t": spec_of(Table("t"), len(addresses))}, addresses, spans)


BUSY = {"info": {"inserted": 1000, "sampled": 40_000, "stale_updates": 5}, "updates": 100}


def test_rates_are_summed_over_the_shards():
    text = text_of(ten_seconds((1, BUSY), (2.5, BUSY)))
    expected = {"inserts/s": "200", "draws/s": "8k", "ratio": "40", "stale": "5.0%"}
    assert expected.items() <= row(text, "t").items()
    assert {"cpu": "25%", "draws/s": "4k", "uptime": "15 s"}.items() <= row(text, "1").items()


@pytest.mark.parametrize(
    ("cpu", "counted", "line"),
    [
        (1, {"learners": {"seconds": 8}}, "Actors are the bottleneck: learners wait 80% of"),
        (1, {"actors": {"seconds": 6}, "learners": {"seconds": 2}}, "Learners are the bottleneck"),
        (9.7, {"actors": {"seconds": 6}}, "The server is the bottleneck: shard 1 uses 97%"),
        (1, BUSY | {"actors": {"seconds": 0.1}}, "Neither side waits"),
        (0, {}, "Idle"),
    ],
)
def test_one_line_names_the_bottleneck(cpu, counted, line):
    assert text_of(ten_seconds((0, {}), (cpu, counted))).splitlines()[1].startswith(line)


def test_of_many_shards_those_that_are_down_or_busiest_are_shown():
    text = text_of(ten_seconds(*[(index / 10, {}) for index in range(30)], down=1), most_shards=3)
    assert re.findall(r"host(\d+):7531  ", text) == ["28", "29", "30"]
    assert row(text, "30")["cpu"] == "down"
    assert "28 more" in text


def test_redirected_it_prints_one_plain_view(server):
    text = output("top", "--address", server.address, "--interval", 0.05)
    frames = row(text, "frames")
    assert (frames["kind"], frames["steps"], frames["full"]) == ("prioritized", "400", "40%")
    assert float(frames["compression"].removesuffix("x")) > 10
    assert re.findall(r"^≤ (\d) +(\d+)%", text, re.MULTILINE) == [
        ("1", "75"),
        ("2", "0"),
        ("5", "25"),
    ]
    assert row(text, ODD_NAME_SHOWN)["steps"] == "10"
    assert "age of all draws: [/b]:cat:" in text
    assert "\x1b" not in text


@pytest.mark.parametrize("width", [24, 40, 60, 80, 120])
def test_a_narrow_terminal_loses_columns_but_no_digits(server, width):
    with watching(server.address) as watcher:
        reading = watcher.poll()
    text = text_of(reading, width)
    assert max(map(cell_len, text.splitlines())) <= width
    assert row(text, "frames").items() <= row(text_of(reading), "frames").items()


@pytest.mark.slow
def test_watching_changes_no_seeded_draw():
    def draws(watched):
        with (
            Server([Table("t", "prioritized")], seed=1) as server,
            Actor(server.address) as actor,
            Learner(server.address) as learner,
            watching(server.address) as watcher,
        ):
            actor.insert_batch("t", np.arange(10_000))
            actor.flush()
            if watched:
                watcher.poll()
            return learner.sample("t", 20).data.tolist()

    assert draws(watched=True) == draws(watched=False)


def test_info_keeps_names_plain_too(server):
    text = CliRunner().invoke(make_app(), ["info", "--address", server.address]).output
    assert row(text, ODD_NAME_SHOWN)["size"] == "10"
    assert "\x1b" not in text


@pytest.mark.slow
def test_an_output_that_is_not_unicode_gets_what_it_can_show():
    with Server([Table("回放", "prioritized")]) as server:
        with Actor(server.address) as actor:
            actor.insert("回放", 1)
        for command in (["top"], ["info"], ["peek", "回放"]):
            text = output(*command, REPLAY_ADDRESS=server.address, PYTHONIOENCODING="ascii")
            assert r"\u56de\u653e" in text


@pytest.mark.slow
def test_what_is_not_there_is_named(server):
    assert "Did you mean 'frames'?" in refusal("top", "frame", "--address", server.address)
    assert "--interval" in refusal("top", "--interval", "nan", "--address", server.address)
    address = f"127.0.0.1:{free_port()}"
    assert address in refusal("top", "--address", address, "--timeout", 0.2)


@pytest.mark.slow
def test_it_follows_a_server_that_comes_back_with_other_tables():
    port = free_port()
    with Server([Table("old")], port=port) as first, watching(first.address) as watcher:
        assert row(text_of(watcher.poll()), "old")
        first.stop()
        assert "No shard answers." in text_of(watcher.poll())
        with Server([Table("new")], port=port):
            assert row(
                eventually(lambda: "new" in (text := text_of(watcher.poll())) and text), "new"
            )


@pytest.mark.slow
def test_in_a_terminal_it_runs_through_a_shards_loss_and_return_until_ctrl_c(tmp_path):
    ours, theirs = pty.openpty()
    shown = bytearray()

    def shows(text):
        start = len(shown)
        eventually(lambda: shown.extend(os.read(ours, 65_536)) or text.encode() in shown[start:])

    with (
        PeerCluster({ODD_NAME: {}}, tmp_path, shards=2) as cluster,
        subprocess.Popen(
            [*COMMAND, "top", "--address", cluster.address, "--interval", "0.3"],
            env=environment({"TERM": "xterm", "COLUMNS": 120, "LINES": 30}),
            stdin=subprocess.DEVNULL,
            stdout=theirs,
            stderr=subprocess.PIPE,
        ) as top,
    ):
        os.close(theirs)
        try:
            with Actor(cluster.address) as actor:
                actor.insert_batch(ODD_NAME, np.arange(100))
            shows("2 of 2 shards up")
            cluster.kill(0, signal.SIGTERM)
            shows("1 of 2 shards up")
            cluster.start(0)
            shows("2 of 2 shards up")
            top.send_signal(signal.SIGINT)
            shows("\x1b[?1049l")  # the terminal's own screen is back
            assert (top.wait(PATIENCE), top.stderr.read()) == (0, b"")
        finally:
            top.kill()
            os.close(ours)
    assert ODD_NAME_SHOWN.encode() in shown
    assert b"\x1b[2J" not in shown
    assert not re.search(rb" -\d", shown), "a restart made a rate negative"
