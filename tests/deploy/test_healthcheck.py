"""The image's health check, which has neither a token nor a certificate."""

import runpy
import socket

import pytest

from replay_client import TLS
from replay_server import Server, Table
from tests.support import ROOT, free_port
from tests.support.keys import TOKEN, Authority

pytestmark = pytest.mark.slow


def check(monkeypatch, port):
    monkeypatch.setenv("REPLAY_PORT", str(port))
    runpy.run_path(str(ROOT / "docker/healthcheck.py"))


@pytest.mark.parametrize("mutual", [False, True])
def test_a_locked_server_passes_quietly(monkeypatch, tmp_path, capfd, mutual):
    authority = Authority(tmp_path)
    tls = TLS(ca=authority.ca, mutual=True, **authority.issue("replay")) if mutual else None
    with Server([Table("replay")], token=TOKEN, tls=tls) as server:
        check(monkeypatch, server.address.rpartition(":")[2])
    assert capfd.readouterr().err == ""


def test_an_absent_or_frozen_server_fails(monkeypatch):
    with pytest.raises(ConnectionRefusedError):
        check(monkeypatch, free_port())
    with socket.create_server(("127.0.0.1", 0)) as frozen, pytest.raises(TimeoutError):
        check(monkeypatch, frozen.getsockname()[1])
