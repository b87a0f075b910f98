"""Which transport a client takes, and that each gives the same batches."""

import os
import pickle
import shutil
import socket

import numpy as np
import pytest

from replay_client import (
    Actor,
    Admin,
    InvalidInputError,
    Learner,
    Sequences,
    Transitions,
    UnauthorizedError,
    UnavailableError,
)
from replay_client.transport import local
from replay_common.wire.local import Peer
from replay_server import Server, Table
from tests.support import assert_identical, children_of, raises_naming, run_python
from tests.support.keys import TOKEN
from tests.transports.rows import ROWS, fill, is_whole


@pytest.fixture(autouse=True)
def _no_choice_made(monkeypatch):
    monkeypatch.delenv("REPLAY_TRANSPORT", raising=False)


def transport_of(address, **options):
    with Learner(address, **options) as learner:
        [shard] = learner.info("t").shards
    return shard.transport


def test_the_argument_beats_the_variable(monkeypatch):
    with Server([Table("t")]) as server:
        assert transport_of(server.address) == "local"
        assert transport_of(server.address, transport="grpc") == "grpc"
        monkeypatch.setenv("REPLAY_TRANSPORT", "grpc")
        assert transport_of(server.address) == "grpc"
        assert transport_of(server.address, transport="auto") == "local"
    with raises_naming(InvalidInputError, "transport", "shm", "auto"):
        Actor("127.0.0.1:1", transport="shm")


def test_a_socket_directory_is_needed_on_both_sides_and_left_empty(tmp_path, monkeypatch):
    sockets = tmp_path / ("long" * 40)
    sockets.mkdir()
    with socket.socket(socket.AF_UNIX) as dead:  # as a killed shard leaves it
        dead.bind(str(short := tmp_path / "s"))
    shutil.move(short, sockets / "replay-dead.sock")
    with Server([Table("t")], socket_dir=sockets, token=TOKEN) as server:
        assert len(list(sockets.iterdir())) == 1
        assert transport_of(server.address, token=TOKEN) == "grpc"
        monkeypatch.setenv("REPLAY_SOCKET_DIR", str(tmp_path / "elsewhere"))
        assert transport_of(server.address, token=TOKEN) == "grpc"
        monkeypatch.setenv("REPLAY_SOCKET_DIR", str(sockets))
        assert transport_of(server.address, token=TOKEN) == "local"
        with pytest.raises(UnauthorizedError):
            transport_of(server.address)
    assert not list(sockets.iterdir())


@pytest.mark.slow
def test_every_transport_gives_the_same_large_batches(tmp_path):
    def batches(transport, in_process):
        tables = [
            Table("packed"),
            Table("plain", compression="none"),
            Table("filed", storage="disk"),
        ]
        folder = tmp_path / f"{transport}-{in_process}"
        with (
            Server(tables, seed=1, in_process=in_process, data_dir=folder) as server,
            Actor(server.address, transport=transport) as actor,
            Learner(server.address, transport=transport, seed=1) as learner,
        ):
            episode = {"obs": {"noise": ROWS, "flat": ROWS // 255}, "action": np.arange(31)}
            episode |= dict.fromkeys(["reward", "terminated", "truncated"], np.zeros(31, bool))
            for table in tables:
                actor.insert_episode(table.name, episode)
            actor.flush()
            views = Transitions(), Transitions(2, frame_stack=3), Sequences(40, pad=True)
            return [learner.sample(t.name, 30, view=view).data for t in tables for view in views]

    expected = batches("grpc", False)
    assert (expected[0]["next_obs"]["noise"] == ROWS[expected[0]["action"] + 1]).all()
    for other in batches("auto", False), batches("auto", True):
        assert_identical(other, expected)
        assert all(data["obs"]["noise"].flags.writeable for data in other)


def test_a_server_in_this_process_has_no_child_and_serves_no_other(tmp_path):
    children = set(children_of(os.getpid()))
    with Server([Table("t")], in_process=True, data_dir=tmp_path, token=TOKEN) as server:
        assert set(children_of(os.getpid())) <= children
        assert transport_of(server.address, token=TOKEN) == "inline"
        with pytest.raises(UnauthorizedError):
            transport_of(server.address)
        with Admin(server.address, token=TOKEN) as admin, pytest.raises(UnauthorizedError):
            admin.clear("t")
        actor = Actor(server.address, token=TOKEN, connect_timeout=0.05)
        fill(actor, "t")
        code = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1])).tables()"
        with pytest.raises(AssertionError, match="no server of this process"):
            run_python(code, pickle.dumps(actor).hex())
    with raises_naming(UnavailableError, "stopped"):
        actor.info("t")
    actor.close()
    again = Server([Table("t")], in_process=True, data_dir=tmp_path)
    with again, Learner(again.address) as learner:
        assert is_whole(learner.sample("t", 32, replace=False))
    with raises_naming(InvalidInputError, "in_process", "shards"):
        Server([Table("t")], in_process=True, shards=2)


def test_a_server_in_this_process_needs_no_token_and_has_an_address_of_its_own():
    code = """
        import sys
        from replay_client import Actor
        from replay_server import Server, Table
        with Server([Table("t")], in_process=True):
            Actor(sys.argv[1]).tables()
    """
    with Server([Table("t")], in_process=True) as server, Admin(server.address) as admin:
        admin.clear("t")
        with pytest.raises(AssertionError, match="no server of this process"):
            run_python(code, server.address)


@pytest.mark.fresh_interpreters
def test_a_server_in_this_process_saves_its_tables_at_exit_and_no_child_keeps_them(tmp_path):
    code = """
        import multiprocessing, sys, time
        from replay_client import Actor
        from replay_server import Server, Table
        def start():
            return Server([Table("t")], in_process=True, data_dir=sys.argv[1], fsync="always")
        with start():
            forking = multiprocessing.get_context("fork")
            forking.Process(target=time.sleep, args=[60], daemon=True).start()
        server = start()
        sys.stderr = sys.stdout
        actor = Actor(server.address)
        actor.insert("t", 7)
    """
    assert run_python(code, tmp_path) == ""
    again = Server([Table("t")], in_process=True, data_dir=tmp_path)
    with again, Learner(again.address) as learner:
        assert learner.last("t", timeout=0) == 7


def test_a_socket_of_another_user_is_not_trusted(monkeypatch):
    with Server([Table("t")]) as server:
        assert transport_of(server.address) == "local"
        monkeypatch.setattr(local, "peer_of", lambda _: Peer(1, os.geteuid() + 1, 0))
        assert transport_of(server.address) == "grpc"
