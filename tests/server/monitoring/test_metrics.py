"""The metrics, as a scrape sees them."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from replay_client import Actor, InvalidInputError, Learner, ReplayError, ReplayTimeoutError
from replay_server import Server, Table
from replay_server.cli.serve_settings import server_arguments
from replay_server.monitoring.metrics_port import MAX_SCRAPES
from tests.support import ROOT, eventually, free_port, free_ports, is_listening
from tests.support.command import serving
from tests.support.monitoring import ODD_NAME, fetch, scrape


@pytest.fixture(scope="module")
def ports():
    return free_ports(2)


@pytest.fixture(scope="module")
def server(ports):
    tables = [
        Table("counted", "prioritized", 200),
        Table("starved", min_size=10),
        Table("held", samples_per_insert=1, tolerance=10),
        Table(ODD_NAME),
    ]
    with Server(tables, shards=2, metrics_port=ports[0]) as server:
        yield server


def total(ports, table, name, **labels):
    return sum(scrape(port, table, **labels)[name] for port in ports)


@pytest.mark.slow
def test_each_shard_reports_its_own_counters(ports, actor, learner):
    actor.insert_batch("counted", np.arange(200))
    actor.flush()
    old = learner.sample("counted", 70)
    actor.insert_batch("counted", np.arange(400))
    actor.flush()
    new = learner.sample("counted", 500)
    learner.update_priorities("counted", np.r_[old.keys, new.keys[:30]], np.ones(100))
    learner.flush()

    expected = {
        "size_steps": 200,
        "capacity_steps": 200,
        "raw_bytes": 1600,
        "inserted_steps_total": 600,
        "evicted_steps_total": 400,
        "sampled_steps_total": 570,
        "sample_age_seconds_count": 570,
        "updates_total": 100,
        "stale_updates_total": 70,
    }
    assert {name: total(ports, "counted", name) for name in expected} == expected
    for port, shard in zip(ports, learner.info("counted").shards, strict=True):
        seen = scrape(port, "counted", shard=str(shard.index))
        assert seen["memory_bytes"] == shard.bytes
        assert seen["samples_per_insert"] == shard.sampled / shard.inserted
        assert "target_samples_per_insert" not in seen
        for request in ("insert", "sample", "update"):
            assert scrape(port, "counted", request=request)["request_duration_seconds_sum"] > 0


def assert_waits_until(release, ports, table, side, other_side):
    def seconds():
        return total(ports, table, "wait_seconds_total", side=side)

    try:
        eventually(lambda: total(ports, table, "waiting_calls", side=side))
        assert seconds() < seconds()
        assert total(ports, table, "wait_seconds_total", side=other_side) == 0
    finally:
        release()
    eventually(lambda: not total(ports, table, "waiting_calls", side=side))
    eventually(lambda: 0 < seconds() == seconds())


def test_a_learners_wait_counts_while_it_goes_on(ports, actor, learner):
    def release():
        actor.insert_batch("starved", np.arange(10))
        draw.result()

    with ThreadPoolExecutor() as threads:
        draw = threads.submit(learner.sample, "starved", 1)
        assert_waits_until(release, ports, "starved", "learner", "actor")


@pytest.mark.slow
def test_an_actors_wait_counts_while_it_goes_on(ports, actor, learner):
    def write():
        for _ in range(4):
            actor.insert_batch("held", np.arange(20))
            actor.flush()

    def release():
        while not writing.done():
            with contextlib.suppress(ReplayTimeoutError):
                learner.sample("held", 5, timeout=0.05)
        writing.result()

    with ThreadPoolExecutor() as threads:
        writing = threads.submit(write)
        assert_waits_until(release, ports, "held", "actor", "learner")
    assert scrape(ports[0], "held")["target_samples_per_insert"] == 1


def test_a_tables_name_stays_a_label(ports, actor):
    actor.insert_batch(ODD_NAME, np.arange(6))
    actor.flush()
    assert total(ports, ODD_NAME, "size_steps") == 6


def test_the_manual_lists_the_metrics_that_there_are(server, ports):
    served = set(re.findall(r"^# TYPE replay_(?!process_)(\w+)", fetch(ports[0]), re.MULTILINE))
    manual = (ROOT / "docs/tools.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `replay_.*?\|", manual, re.MULTILINE)
    assert set(re.findall(r"`replay_(?!process_)(\w+)", "".join(rows))) == served
    for family in text_string_to_metric_families(fetch(ports[0])):
        assert family.name.startswith("replay_")


def test_metrics_are_served_on_the_shards_host_only(server, ports):
    sockets = [
        each for shard in psutil.Process().children() for each in shard.net_connections("tcp")
    ]
    bound = {tuple(each.laddr) for each in sockets if each.laddr.port in ports}
    assert bound == {("127.0.0.1", port) for port in ports}


def test_idle_callers_are_limited(server, ports):
    def served():
        with socket.create_connection(("127.0.0.1", ports[0])) as connection:
            with contextlib.suppress(ConnectionError):
                connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
                return connection.makefile("rb").read().startswith(b"HTTP/1.0 200")
            return False

    with contextlib.ExitStack() as stack:
        for _ in range(MAX_SCRAPES + 1):
            stack.enter_context(socket.create_connection(("127.0.0.1", ports[0])))
        assert not served()
    eventually(served)


def test_a_taken_port_is_named():
    first, second = free_ports(2)
    with socket.create_server(("127.0.0.1", second)):  # noqa: SIM117
        with pytest.raises(ReplayError, match=f"port {second} is taken"):
            Server([Table("t")], shards=2, metrics_port=first)


def test_a_port_that_a_shard_needs_is_refused():
    first, second, _ = free_ports(3)
    with pytest.raises(InvalidInputError, match=f"port {second} .* metrics_port"):
        Server([Table("t")], shards=2, port=first, metrics_port=second)


@pytest.mark.parametrize("port", [0, -1, 65_535, True, "9100"])
def test_what_is_no_port_for_two_shards_is_refused(port):
    with pytest.raises(InvalidInputError, match="metrics_port"):
        Server([Table("t")], shards=2, metrics_port=port)


def test_the_config_file_sets_the_port(tmp_path):
    (tmp_path / "replay.toml").write_text("metrics_port = 9100")
    assert server_arguments(tmp_path / "replay.toml", {})["metrics_port"] == 9100


@pytest.mark.slow
def test_one_shard_of_a_cluster_takes_the_port_as_given():
    absent, own, metrics = free_ports(3)
    peers = f"127.0.0.1:{absent},127.0.0.1:{own}"
    with serving("--peers", peers, "--shard-index", 1, REPLAY_METRICS_PORT=metrics):
        assert scrape(metrics, "uniform", shard="1")["size_steps"] == 0


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


@pytest.mark.slow
def test_promtool_finds_no_fault(server, ports):
    command = [program("promtool"), "check", "metrics"]
    done = subprocess.run(command, input=fetch(ports[0]), capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.slow
def test_prometheus_scrapes_every_shard_and_takes_the_manuals_queries(tmp_path):
    command, web, ports = (
        [program("prometheus"), "--config.file=prometheus.yml"],
        free_port(),
        free_ports(2),
    )
    job = {"job_name": "replay", "static_configs": [{"targets": [f"127.0.0.1:{p}" for p in ports]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    manual = (ROOT / "docs/tools.md").read_text(encoding="utf-8")
    queries = re.findall(r"^[^#\n].*", manual.split("```promql\n")[1].split("```")[0], re.MULTILINE)

    def ask(query):
        reply = fetch(web, "/api/v1/query?" + urllib.parse.urlencode({"query": query}))
        return json.loads(reply)["data"]["result"]

    with (
        Server([Table(ODD_NAME)], shards=2, metrics_port=ports[0]) as server,
        Actor(server.address) as actor,
        Learner(server.address) as learner,
        subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{web}"], cwd=tmp_path) as real,
    ):
        try:
            actor.insert_batch(ODD_NAME, np.arange(1000))
            actor.flush()
            learner.sample(ODD_NAME, 64)
            eventually(
                lambda: is_listening(f"127.0.0.1:{web}") and "Ready" in fetch(web, "/-/ready")
            )
            eventually(lambda: len(ask("replay_size_steps == 500")) == 2)
            [steps] = ask("sum by (table) (replay_size_steps)")
            assert (steps["metric"], steps["value"][1]) == ({"table": ODD_NAME}, "1000")
            assert len(queries) >= 4
            eventually(lambda: all(map(ask, queries)))
        finally:
            real.terminate()
