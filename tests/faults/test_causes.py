"""An error names its true cause, and what it reports is what happened."""

import fcntl
import os
import resource

import grpc
import numpy as np
import psutil
import pytest

from replay_client import Actor, InvalidInputError, ReplayError, UnavailableError
from replay_common.wire import replay_pb2 as pb
from replay_server import Server, Table
from replay_server.storage import files
from tests.support import raises_naming
from tests.support.calls import dial
from tests.support.shards import Shards

pytestmark = pytest.mark.layouts(1)


def run_in_shards(monkeypatch, folder, code):
    """Every Python that starts from now on runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def test_a_ring_that_cant_be_mapped_is_named_and_the_shard_stays_up():
    with Shards([Table("t"), Table("small", capacity=9)], 1) as shards:
        shard = psutil.Process(shards.pid(0))
        with Actor(shards.addresses) as actor:
            actor.insert("small", 1)
            actor.flush()
            shard.rlimit(resource.RLIMIT_AS, (shard.memory_info().vms + (1 << 30),) * 2)
            with raises_naming(ReplayError, "won't reserve", "capacity") as caught:
                actor.insert("t", np.zeros(2000, np.uint8))
                actor.flush()
            assert not isinstance(caught.value, UnavailableError)
            assert actor.info("small").shards[0].up


def test_an_exception_in_a_handler_is_passed_on(monkeypatch, tmp_path):
    run_in_shards(monkeypatch, tmp_path, "import difflib; difflib.get_close_matches = None")
    with Server([Table("t")]) as server, Actor(server.address) as actor:
        with raises_naming(ReplayError, "the shard failed", "TypeError"):
            ask(actor, "Info", pb.InfoRequest(table="unknown"))
        assert actor.info("t").shards[0].up


def test_a_failed_sync_is_reported_as_what_it_is(monkeypatch, tmp_path):
    full = tmp_path / "full"
    code = f"""if True:
        import errno, os
        def fsync(file, real=os.fsync):
            if os.path.exists({str(full)!r}):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real(file)
        os.fsync = fsync
    """
    run_in_shards(monkeypatch, tmp_path, code)
    with (
        Server([Table("t")], data_dir=tmp_path / "data", fsync="always") as server,
        Actor(server.address) as actor,
    ):
        full.touch()
        actor.insert_batch("t", np.arange(3))
        with raises_naming(ReplayError, "3 steps are in the table", "No space") as caught:
            actor.flush()
        assert "not stored" not in str(caught.value)
        assert actor.info("t").size == 3


def test_a_sync_reaches_the_drive_on_macos(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda file, command: asked.append(command))
    files.sync_path(tmp_path)
    assert asked == [51]


def test_a_key_that_is_no_text_is_refused(actor, table):
    with raises_naming(InvalidInputError, "surrogate"):
        actor.insert(table, {"name\udc80": 1})


def test_a_long_refusal_in_chinese_arrives(server, actor, table):
    words = ["观测" * 120 + str(number) for number in range(40)]
    actor.insert(table, dict.fromkeys(words, 1))
    actor.flush()
    request = pb.InsertRequest(open={"table": table, "schema": {"item": {"dtype": "int8"}}})
    with dial(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        call = channel.stream_stream("/replay.v1.Replay/Insert")
        list(call(iter([request.SerializeToString()])))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words[0] in caught.value.details()


def ask(client, method, request):
    session = client._session
    return session.cluster(session.deadline()).ask(method, request, session.deadline())
