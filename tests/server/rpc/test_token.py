"""The token: on every call, from any file, between shards, and never shown."""

import codecs
import pickle
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from replay_client import Actor, Admin, InvalidInputError, Learner, UnauthorizedError
from replay_common.connection import SERVICE
from replay_server import Server, Table
from replay_server.cli.connection import read_token
from replay_server.rpc.standard import HEALTH
from tests.support import PATIENCE, PeerCluster, eventually, raises_naming
from tests.support.calls import (
    BEARER,
    REFLECTION,
    assert_works,
    dial,
    reaches,
    reflect,
    reflected_file,
)
from tests.support.keys import ADMIN_TOKEN, OTHER_TOKEN, TOKEN

WRONG = {
    "none": [],
    "empty": [("authorization", "")],
    "no token": [("authorization", "Bearer")],
    "another": [("authorization", f"Bearer {OTHER_TOKEN}")],
    "shorter": [("authorization", f"Bearer {TOKEN[:-1]}")],
    "longer": [("authorization", f"Bearer {TOKEN}0")],
    "in capitals": [("authorization", f"Bearer {TOKEN.upper()}")],
    "no scheme": [("authorization", TOKEN)],
    "another header": [("token", f"Bearer {TOKEN}")],
}


@pytest.fixture(scope="module")
def paths(locked):
    """Every call that a shard says it has, apart from health."""
    with dial(locked.address) as channel:
        names = {each.name for each in reflect(channel, list_services="").services.service}
        found = [
            f"/{name}/{method.name}"
            for name in names - {HEALTH}
            for service in reflected_file(channel, file_containing_symbol=name).service
            for method in service.method
        ]
    assert set(found) >= {f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods}
    return found + REFLECTION


def outcome(channel, path, metadata):
    """On the wire, one empty message is a request for a call of any kind."""
    call = channel.stream_stream(path)(iter([b""]), PATIENCE, metadata)
    try:
        return len(list(call)), call.code()
    except grpc.RpcError as error:
        assert TOKEN not in str(error) and OTHER_TOKEN not in str(error)
        return 0, error.code()


@pytest.mark.parametrize("metadata", WRONG.values(), ids=WRONG)
def test_every_call_of_every_shard_refuses_a_missing_or_wrong_token(locked, paths, metadata):
    for address in locked.addresses:
        with dial(address) as channel:
            for path in paths:
                assert outcome(channel, path, metadata) == (0, grpc.StatusCode.UNAUTHENTICATED), (
                    path
                )


@pytest.mark.parametrize(
    ("token", "refused"),
    [(TOKEN, {"Change", "SaveCheckpoint", "ListCheckpoints"}), (ADMIN_TOKEN, set())],
    ids=["an actor's", "the admin's"],
)
def test_the_same_calls_get_through_with_a_token(locked, paths, token, refused):
    with dial(locked.address) as channel:
        for path in paths:
            _, code = outcome(channel, path, [("authorization", f"Bearer {token}")])
            if path.rpartition("/")[2] in refused:
                assert code == grpc.StatusCode.UNAUTHENTICATED, path
            else:
                assert code in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT), path


def test_only_the_admin_token_changes_a_locked_server(locked, monkeypatch):
    monkeypatch.setenv("REPLAY_TOKEN", TOKEN)
    with Admin(locked.address) as admin:
        assert "untouched" in admin.tables()
        with raises_naming(UnauthorizedError, "admin token", "REPLAY_ADMIN_TOKEN"):
            admin.drop("untouched")
    monkeypatch.setenv("REPLAY_ADMIN_TOKEN", ADMIN_TOKEN)
    with Admin(locked.address) as admin:
        admin.create("made")
        assert all(shard.up for shard in admin.info("made").shards)
        admin.drop("made")


@pytest.mark.parametrize(
    ("tokens", "fact"), [({"token": TOKEN}, "has none"), ({"admin_token": TOKEN}, "needs the")]
)
def test_a_server_with_one_token_takes_no_change_from_an_actor(tokens, fact):
    token = tokens.get("token")
    with Server([Table("t")], **tokens) as server, Admin(server.address, token=token) as admin:
        assert admin.info("t").size == 0
        with raises_naming(UnauthorizedError, "admin token", fact):
            admin.clear("t")


def test_the_two_tokens_must_differ():
    with raises_naming(InvalidInputError, "admin token", "differ"):
        Server([Table("t")], token=TOKEN, admin_token=TOKEN)


def test_a_connection_is_not_unlocked_by_an_earlier_call(locked):
    path = f"/{SERVICE.full_name}/Describe"
    with dial(locked.address) as channel:
        assert outcome(channel, path, BEARER) == (1, grpc.StatusCode.OK)
        assert outcome(channel, path, []) == (0, grpc.StatusCode.UNAUTHENTICATED)


@pytest.mark.parametrize(("token", "fault"), [(None, "wants a token"), (OTHER_TOKEN, "wrong")])
@pytest.mark.parametrize(
    ("client", "call"),
    [
        (Actor, lambda actor: actor.insert("untouched", 1)),
        (Actor, lambda actor: actor.weights()),
        (Learner, lambda learner: learner.info("untouched")),
        (Learner, lambda learner: learner.sample("untouched", 1)),
        (Learner, lambda learner: next(learner.batches("untouched", 1))),
        (Learner, lambda learner: learner.publish({"w": np.zeros(1)})),
    ],
)
def test_clients_are_told_what_to_do(locked, client, call, token, fault):
    with (
        client(locked.address, token=token) as refused,
        raises_naming(UnauthorizedError, locked.address, fault, "REPLAY_TOKEN") as caught,
    ):
        call(refused)
    assert OTHER_TOKEN not in repr(caught.value) + repr(refused)
    with Learner(locked.address, token=TOKEN) as learner:
        assert learner.info("untouched").inserted == 0


def test_the_token_lets_in_clients_and_other_shards(locked):
    assert_works(locked.address, token=TOKEN)
    eventually(lambda: reaches(locked.address, 1, token=TOKEN))


def test_a_pickled_client_keeps_the_token_of_the_variable(locked, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("REPLAY_TOKEN", TOKEN)
        pickled = pickle.dumps(Learner(locked.address))
    with pickle.loads(pickled) as learner:
        assert "replay" in learner.tables()


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\ufeff{}", "\ufeff{}\r\n", " {} \n\n"])
def test_a_token_file_works_however_it_was_saved(locked, tmp_path, form):
    (file := tmp_path / "token").write_bytes(form.format(TOKEN).encode())
    for token in (read_token(file), file.read_bytes().decode()):
        with Learner(locked.address, token=token) as learner:
            assert "replay" in learner.tables()


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "empty"),
        (b"\r\n", "empty"),
        (codecs.BOM_UTF8, "empty"),
        (TOKEN.encode("utf-16"), "UTF-8"),
        (TOKEN.encode("utf-16-le"), "printable ASCII"),
        (f"{TOKEN}\n{OTHER_TOKEN}\n".encode(), "one line"),
        (f"{TOKEN}é".encode(), "printable ASCII"),
        (TOKEN.encode() * 200, "4096"),
    ],
    ids=["empty", "blank", "mark alone", "UTF-16", "no mark", "two lines", "accent", "long"],
)
def test_a_bad_token_file_starts_no_server_and_is_not_quoted(tmp_path, content, fault):
    (file := tmp_path / "token").write_bytes(content)
    with raises_naming(InvalidInputError, fault) as caught:
        Server([Table("replay")], token=read_token(file))
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("token", ["", " \n", TOKEN.encode(), 1234])
def test_a_token_that_is_no_text_starts_no_server(token):
    with raises_naming(InvalidInputError, "token"):
        Server([Table("replay")], token=token)


def test_no_repr_shows_the_token(locked):
    with (
        Actor(locked.address, token=TOKEN) as actor,
        Learner(locked.address, token=TOKEN) as learner,
    ):
        configs = [shard.config for shard in locked._launcher._shards.values()]
        shown = [locked, *configs, actor, vars(actor), actor.writer("untouched"), vars(learner)]
        for each in [*shown, learner.info("replay")]:
            assert TOKEN not in f"{each!r} {each}"


@pytest.mark.fresh_interpreters
@pytest.mark.slow
def test_shards_with_different_tokens_say_so_and_show_neither(tmp_path):
    tokens = [TOKEN, OTHER_TOKEN]
    for index, token in enumerate(tokens):
        (tmp_path / f"token{index}").write_text(token)
    flags = ["--token-file", tmp_path / "token{index}", "--data-dir", tmp_path / "data"]
    with PeerCluster({"replay": {}}, tmp_path, shards=2, flags=flags) as cluster:
        eventually(lambda: all("the token is wrong" in cluster.log(index) for index in (0, 1)))
        assert not reaches(cluster.address, 1, token=TOKEN)
        with (
            Learner(cluster.address, token=TOKEN) as learner,
            raises_naming(UnauthorizedError, cluster.addresses[1]),
        ):
            learner.tables()

        launchers = [psutil.Process(process.pid) for process in cluster.processes.values()]
        shards = [shard for launcher in launchers for shard in launcher.children()]
        assert len(shards) == 2
        shown = [str((each.cmdline(), each.environ())) for each in launchers + shards]
        shown += [cluster.log(0), cluster.log(1)]
        stored = filter(Path.is_file, (tmp_path / "data").rglob("*"))
        shown += [str(file.read_bytes()) for file in stored]
        assert not [text for text in shown for token in tokens if token in text]
        assert cluster.log(0).count("the token is wrong") == 1
