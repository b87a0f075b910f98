"""Starting and stopping a server from Python."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from replay_client import Actor, Learner, ReplayTimeoutError, UnavailableError
from replay_server import Server, Table, machine
from tests.support import (
    PATIENCE,
    eventually,
    free_ports,
    is_listening,
    raises_naming,
    start_python,
)

TABLES = [Table("replay")]


def test_shards_serve_on_consecutive_ports_until_stopped():
    ports = free_ports(3)
    with Server(TABLES, shards=3, port=ports[0]) as server:
        assert list(server.addresses) == [f"127.0.0.1:{port}" for port in ports]
        assert all(map(is_listening, server.addresses))
        server.stop()
        assert not any(map(is_listening, server.addresses))


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from replay_client import Actor\n"
        "from replay_server import Server, Table\n"
        "print('starting')\n"
        "server = Server([Table('replay')], shards=2)\n"
        "print(len(Actor(server.address).info('replay').shards), 'shards')\n"
    )
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "starting\n2 shards\n", "")


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_shards_end_with_their_parent(ending):
    script = """
        from replay_server import Server, Table
        server = Server([Table("replay")], shards=2)
        print(*server.addresses, flush=True)
        input()
    """
    with start_python(script) as parent:
        addresses = parent.stdout.readline().split()
        assert [is_listening(address) for address in addresses] == [True, True]
        if ending == "kill":
            parent.kill()
        parent.communicate("\n", PATIENCE)
    eventually(lambda: not any(map(is_listening, addresses)))


@pytest.mark.slow
def test_a_dropped_server_stops_once_no_client_uses_it(caplog):
    held = Server(TABLES)
    actor = Actor(Server(TABLES).address.replace("127.0.0.1", "localhost"))
    dropped = Server(TABLES).address
    with held, actor:
        eventually(lambda: not is_listening(dropped))
        assert dropped in caplog.text
        assert is_listening(held.address)
        [used] = actor.info("replay").shards
    eventually(lambda: not is_listening(used.address))


@pytest.mark.parametrize(("high", "most"), [(2**27, "max"), (2**27, 2**28), (2**28, 2**27)])
def test_the_lower_limit_of_a_control_group_counts(monkeypatch, tmp_path, high, most):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "memory.high").write_text(f"{high}\n")
    (tmp_path / "job" / "memory.max").write_text(f"{most}\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert machine.memory_limit() == 2**27


def test_shards_outlive_the_thread_that_started_them():
    with ThreadPoolExecutor(1) as threads:
        server = threads.submit(Server, TABLES).result()
    with server, Actor(server.address) as actor:
        actor.insert("replay", 1)
        actor.flush()
        assert actor.info("replay").size == 1


def test_a_second_server_on_the_same_port_is_refused():
    with Server(TABLES) as first:
        port = int(first.address.rpartition(":")[2])
        with raises_naming(Exception, port):
            Server([Table("other")], port=port)
        with Actor(first.address) as actor:
            assert actor.info("replay").size == 0


def test_one_taken_port_leaves_no_shard_running():
    free, taken = free_ports(2)
    with socket.create_server(("127.0.0.1", taken)), raises_naming(Exception, taken):
        Server(TABLES, shards=2, port=free)
    assert not is_listening(f"127.0.0.1:{free}")


@pytest.mark.slow
def test_a_waiting_draw_ends_with_its_server():
    with (
        Server(TABLES) as server,
        Learner(server.address, connect_timeout=1) as learner,
        ThreadPoolExecutor() as threads,
    ):
        learner.info("replay")
        waiting = threads.submit(learner.sample, "replay", 1, timeout=PATIENCE)
        with pytest.raises(ReplayTimeoutError):
            learner.sample("replay", 1, timeout=0.2)
        server.stop()
        with raises_naming(UnavailableError, server.address):
            waiting.result(PATIENCE)


def test_close_says_how_many_steps_a_dead_server_never_confirmed():
    with Server(TABLES) as server:
        actor = Actor(server.address, connect_timeout=1)
        actor.insert("replay", 0)
        actor.flush()
    for value in range(17):
        actor.insert("replay", value)
    with raises_naming(UnavailableError, 17):
        actor.close()


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({"kind": "prioritised"}, ["kind", "prioritized"]),
        ({"capacity": 0}, ["capacity"]),
        ({"capacity": 10, "min_size": 11}, ["min_size", 10, 11]),
        ({"alpha": -1}, ["alpha"]),
        ({"epsilon": float("nan")}, ["epsilon"]),
        ({"compression": "zip"}, ["compression"]),
    ],
)
def test_a_bad_table_option_is_named(options, facts):
    with raises_naming(ValueError, *facts):
        Table("replay", **options)


def test_a_misspelt_table_option_is_named_with_the_nearest():
    with raises_naming((TypeError, ValueError), "capacty", "capacity"):
        Table("replay", capacty=10)


@pytest.mark.parametrize(
    ("tables", "shards", "facts"),
    [
        ([Table("replay", capacity=2)], 3, ["capacity", 2, 3]),
        ([Table("replay"), Table("replay")], 1, ["replay"]),
        (TABLES, 0, ["shards"]),
    ],
    ids=["capacity below the shard count", "repeated name", "no shards"],
)
def test_a_server_that_cannot_work_is_refused(tables, shards, facts):
    with raises_naming(ValueError, *facts):
        Server(tables, shards=shards)
