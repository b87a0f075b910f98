"""`replay-server serve`, as a process."""

import json
import os
import signal
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
import trustme

from replay_client import Actor, Learner
from tests.support.command import COMMAND, output, refusal, serving
from tests.support.ports import free_port, free_ports, is_listening
from tests.support.processes import children_of
from tests.support.waiting import PATIENCE

# The tests themselves may run under nohup, and a signal that is ignored stays so in a child.
HEARING_HANG_UPS = (
    sys.executable,
    "-c",
    "import runpy, signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
    "runpy.run_module('replay_server', run_name='__main__')",
)


def test_version():
    assert output("--version") == f"replay-server {version('replay-server')}\n"


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    ports = free_ports(2)
    config = tmp_path / "replay.toml"
    config.write_text("port = 1\nshards = 3\n[tables.a]\ncapacity = 10\n[tables.b]\ncapacity = 20")
    variables = {"REPLAY_PORT": 2, "REPLAY_SHARDS": 2, "REPLAY_TABLES": "b:episodic:30"}
    with serving("--port", ports[0], REPLAY_CONFIG=config, **variables) as server:
        assert server.addresses == [f"127.0.0.1:{port}" for port in ports]
        with Learner(server.address) as learner:
            assert [learner.info(name).capacity for name in learner.tables()] == [10, 30]


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.kill, signal.SIGTERM),
        (os.killpg, signal.SIGTERM),
        (os.killpg, signal.SIGINT),
        (os.killpg, signal.SIGHUP),
    ],
    ids=["SIGTERM", "SIGTERM to the group", "Ctrl-C", "SIGHUP"],
)
def test_a_signal_stops_every_shard_cleanly(send, number, capfd):
    with serving("--port", 0, "--shards", 2, command=HEARING_HANG_UPS) as server:
        shards = children_of(server.process.pid)
        assert len(shards) == 2
        send(server.process.pid, number)
        assert server.process.wait(PATIENCE) == 0
        assert server.process.stdout.read() == "Stopped\n"
    assert not any(shard.is_running() for shard in shards)
    assert not any(map(is_listening, server.addresses))
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_stop_is_clean_when_nobody_is_left_to_read_of_it():
    with serving("--port", 0, command=HEARING_HANG_UPS, PYTHONUNBUFFERED="") as server:
        server.process.stdout.close()
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_under_nohup_a_hang_up_is_ignored():
    with serving("--port", 0, command=("nohup", *COMMAND)) as server:
        server.process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.5)
        assert is_listening(server.address)


def test_a_stop_with_clients_connected_logs_no_error(capfd):
    with serving("--port", 0) as server, Actor(server.address) as actor:
        for table in ("uniform", "prioritized"):
            actor.insert(table, 1)
        actor.flush()
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("flags", [("--data-dir", ""), ("--fsync", "always"), ("--salvage",)])
def test_a_setting_that_would_quietly_keep_nothing_is_refused(flags):
    assert "data_dir" in refusal("serve", "--port", 0, *flags)


def test_a_data_directory_outlives_the_server(tmp_path):
    flags = ("--port", 0, "--data-dir", tmp_path, "--fsync", "always")
    with serving(*flags) as server, Actor(server.address) as actor:
        actor.insert("uniform", 42)
    with serving(*flags) as server, Learner(server.address) as learner:
        assert learner.last("uniform", timeout=PATIENCE) == 42


@pytest.mark.slow
def test_peers_listen_at_their_own_entries():
    peers = [f"127.0.0.1:{port}" for port in free_ports(2)]
    with (
        serving("--peers", ", ".join(peers), "--shard-index", 0),
        serving(REPLAY_PEERS=",".join(peers), REPLAY_SHARD_INDEX=1),
        Learner(peers[1]) as learner,
    ):
        shards = learner.info("uniform").shards
        assert [(shard.address, shard.up) for shard in shards] == [(peer, True) for peer in peers]


@pytest.mark.slow
def test_a_token_file_locks_the_server(tmp_path):
    (token := tmp_path / "token").write_text("open-sesame\n")
    with serving("--port", 0, "--token-file", token) as server:
        info = ("info", "--address", server.address)
        assert "token" in refusal(*info)
        assert "uniform" in output(*info, REPLAY_TOKEN="open-sesame")
        assert "uniform" in output(*info, "--token-file", token, REPLAY_TOKEN="wrong")


@pytest.mark.slow
def test_mutual_tls_admits_only_clients_with_a_certificate(tmp_path):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    leaf.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    leaf.private_key_pem.write_to_path(tmp_path / "key")
    trust = ("--tls-ca", tmp_path / "ca")
    identity = ("--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key")
    with serving("--port", 0, "--mutual-tls", *trust, *identity) as server:
        info = ("info", "--json", "--address", server.address, *trust)
        assert len(json.loads(output(*info, *identity))["tables"]) == 3
        assert server.address in refusal(*info, "--timeout", 1)


def test_a_port_in_use_is_named():
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        assert str(port) in refusal("serve", "--port", port)


@pytest.mark.parametrize(
    ("flags", "variables", "word"),
    [
        (["--token", "secret"], {}, "--token-file"),
        ([], {"REPLAY_SHARDS": "many"}, "REPLAY_SHARDS"),
        (["--shards", 0], {}, "shards"),
        (["--port", 70_000], {}, "port"),
        (["--config", "absent.toml"], {}, "absent.toml"),
        (["--table", "a:uniform:1", "--shards", 2], {}, "capacity"),
        (["--peers", "127.0.0.1:1,127.0.0.1:2"], {}, "index"),
        (["--tls-cert", "absent.pem", "--tls-key", "absent.pem"], {}, "absent.pem"),
    ],
)
def test_a_bad_setting_ends_with_one_message_that_names_it(flags, variables, word):
    assert word in refusal("serve", *flags, **variables)
