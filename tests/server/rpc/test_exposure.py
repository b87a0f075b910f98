"""Beyond loopback, a server starts only if it is locked, or told that it need not be."""

import sys

import pytest

from replay_client import TLS, InvalidInputError
from replay_server import Server, Table, machine
from tests.support import assert_names, raises_naming
from tests.support.command import COMMAND
from tests.support.keys import TOKEN
from tests.support.network import Network

WAYS_OUT = ("--token-file", "token=", "mutual TLS", "--insecure", "insecure=True")


class WouldListenError(Exception):
    pass


@pytest.fixture
def start(monkeypatch):
    """Ends before the first bind, so that even a broken guard opens no port on this machine."""

    def stop(*_):
        raise WouldListenError

    monkeypatch.setattr(machine, "check_port", stop)
    return lambda **options: Server([Table("replay")], **options)


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "[::]", "192.0.2.1", "2001:db8::1"])
def test_an_open_server_is_refused_and_shown_the_ways_out(start, host):
    with raises_naming(InvalidInputError, host.strip("[]"), *WAYS_OUT):
        start(host=host)


def test_tls_alone_is_no_lock(start, authority):
    with raises_naming(InvalidInputError, *WAYS_OUT):
        start(host="0.0.0.0", tls=TLS(ca=authority.ca, **authority.issue("replay")))


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_needs_no_lock(start, host):
    with pytest.raises(WouldListenError):
        start(host=host)


@pytest.fixture
def hosts(tmp_path):
    with Network(tmp_path) as network:
        yield network.add("server"), network.add("client")


def info(client, server, **variables):
    return client.run(*COMMAND, "info", "--address", server.ip, "--timeout", 2, **variables)


@pytest.mark.netns
def test_by_default_no_other_host_gets_in(hosts):
    server, client = hosts
    server.serve(*COMMAND, "serve")
    assert "no answer" in info(client, server).stderr


@pytest.mark.netns
@pytest.mark.parametrize("variables", [{}, {"REPLAY_TOKEN": "", "REPLAY_INSECURE": "false"}])
def test_the_command_refuses_to_be_open(hosts, variables):
    done = hosts[0].run(*COMMAND, "serve", "--host", "0.0.0.0", **variables)
    assert done.returncode == 1
    assert_names(done.stderr, "REPLAY_TOKEN", *WAYS_OUT)


@pytest.mark.netns
@pytest.mark.parametrize("way", ["token", "mutual TLS", "insecure"])
def test_each_way_out_lets_another_host_in(hosts, authority, way):
    def identity(name):
        files = {"ca": authority.ca, **authority.issue(name)}
        return {f"REPLAY_TLS_{role.upper()}": file for role, file in files.items()}

    server, client = hosts
    lock, key = {
        "token": ({"REPLAY_TOKEN": TOKEN}, {"REPLAY_TOKEN": TOKEN}),
        "mutual TLS": ({"REPLAY_MUTUAL_TLS": "true", **identity(server.ip)}, identity("client")),
        "insecure": ({"REPLAY_INSECURE": "true"}, {}),
    }[way]
    server.serve(*COMMAND, "serve", "--host", "0.0.0.0", "--shards", 2, **lock)
    shown = client.run(*COMMAND, "info", "--address", server.ip, "--timeout", 30, **key).stdout
    assert f"{server.ip}:7532" in shown and "down" not in shown
    assert (info(client, server).returncode == 0) == (way == "insecure")
    assert "can't talk" not in server.log


@pytest.mark.netns
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "127.0.0.1", "::1", "localhost"])
def test_the_metrics_listen_where_grpc_does(tmp_path, host):
    probe = """
import socket
for port in (7531, 9531):
    families = {"127.0.0.1": socket.AF_INET, "::1": socket.AF_INET6}
    print([at for at, kind in families.items() if not socket.socket(kind).connect_ex((at, port))])
"""
    with Network(tmp_path) as network:
        network.hosts_file.write_text("127.0.0.1 localhost\n::1 localhost\n")
        server = network.add("server")
        server.serve(*COMMAND, "serve", "--insecure", "--host", host, "--metrics-port", 9531)
        found = server.run(sys.executable, "-c", probe).stdout.splitlines()
    both = ["127.0.0.1", "::1"]
    assert found == [str([host] if host in both else both)] * 2
