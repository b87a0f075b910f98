"""What belongs to a later version is refused, naming both versions."""

import json
import shutil

import grpc
import numpy as np
import pytest

from replay_client import (
    Actor,
    InvalidInputError,
    Learner,
    Offsets,
    Ragged,
    ReplayError,
    Sequences,
    Streams,
    Transitions,
)
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.versions import PROTOCOL
from replay_server import Server, Table
from replay_server.core.records import Code
from replay_server.storage.files import FORMAT, frame, read_records
from tests.contract.views.plain import hindsight, with_goals
from tests.server.storage import format_1
from tests.server.storage.inline import files
from tests.server.storage.test_formats import STORED
from tests.support import (
    assert_names,
    draw,
    episode,
    raises_naming,
    run_python,
    run_released,
    start_released,
)
from tests.support.calls import dial

pytestmark = pytest.mark.layouts(1)

FIELD_99 = b"\x9a\x06\x00"  # an empty message, in a field that no version has yet
LATER_CLIENT = [("replay-protocol", "7")]


def from_the_future(message):
    message.MergeFromString(FIELD_99)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda draw: from_the_future(draw.view), id="a view"),
        pytest.param(lambda draw: from_the_future(draw.view.episodes), id="an option of a view"),
        pytest.param(from_the_future, id="an option of a draw"),
    ],
)
def test_an_unknown_draw_is_refused(server, actor, table, change):
    actor.insert_episode(table, episode(0, 3))
    actor.flush()
    request = pb.SampleRequest(open={"table": table}, draw={"count": 1})
    change(request.draw)
    with dial(server.address) as channel:
        call = channel.stream_stream("/replay.v1.Replay/Sample", None, pb.SampleResponse.FromString)
        [reply] = call(iter([request.SerializeToString()]), metadata=LATER_CLIENT)
    assert not reply.HasField("drawn")
    assert_names(reply.refusal.reason, f"version {PROTOCOL}", "version 7", "field 99")


def test_an_unknown_type_of_field_is_refused(server, table):
    request = pb.DeclareRequest(table=table, proposal={"item": {"dtype": "int8"}})
    from_the_future(request.proposal.item)
    with dial(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        call = channel.unary_unary("/replay.v1.Replay/Declare")
        call(request.SerializeToString(), metadata=LATER_CLIENT)
    assert_names(caught.value.details(), f"version {PROTOCOL}", "version 7", "Nest")


def add_record(table):
    with max(table.glob("journal-*")).open("ab") as journal:
        journal.writelines(frame(99, [b"new"]))


def add_snapshot_entry(table):
    first, *rest = read_records(table / "snapshot")
    state = json.dumps(json.loads(bytes(first.buffers[0])) | {"queue": 1}).encode()
    with (table / "snapshot").open("wb") as snapshot:
        snapshot.writelines(frame(Code.STATE, [state]))
        for record in rest:
            snapshot.writelines(frame(record.code, list(map(bytes, record.buffers))))


@pytest.mark.parametrize("change", [add_record, add_snapshot_entry])
def test_a_later_file_is_no_damage_and_is_not_salvaged(tmp_path, change):
    data_dir = shutil.copytree(STORED / "format-1", tmp_path / "data")
    for table in data_dir.glob("shard-*/table-uniform-*"):
        change(table)
    before = files(data_dir)
    with raises_naming(ReplayError, "later format", f"format {FORMAT}", "upgrade"):
        Server(format_1.TABLES, shards=2, data_dir=data_dir, salvage=True)
    assert {name: data for name, data in files(data_dir).items() if name in before} == before


@pytest.mark.slow
def test_a_client_knows_an_old_shard_and_works_with_it(server, learner, table, caplog):
    assert learner.info(table).shards[0].protocol == 3
    script = """
        from replay_server import Server, Table
        with Server([Table("t")]) as server:
            print(server.address, flush=True)
            input()
    """
    with start_released(script) as old:
        address = old.stdout.readline().strip()
        with Actor(address) as actor:
            for obs in (["a", "b", "c"], [b"a", b"b", b"c"], Ragged([[1], [], [2, 3]])):
                with raises_naming(InvalidInputError, "obs", "version 2", "upgrade the server"):
                    actor.insert_episode("t", episode(0, 2) | {"obs": obs})
            actor.insert_episode("t", episode(0, 2))
        with Learner(address) as learner:
            assert learner.info("t").shards[0].protocol == 1
            assert learner.sample("t", 2, view=Transitions(2)).data["next_obs"].tolist() == [2, 2]
            data = learner.sample("t", 2, view=Transitions(2), fields=["next_obs"]).data
            assert {name: values.tolist() for name, values in data.items()} == {"next_obs": [2, 2]}
            learner.publish([np.arange(3)] * 2)  # tied, which this shard would misread
            with Actor(address) as actor:
                assert [each.tolist() for each in actor.weights()[1]] == [[0, 1, 2]] * 2
        old.communicate("\n")
    assert_names(caplog.text, "version 1", f"version {PROTOCOL}")


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_old_shard_never_passes_off_another_view_as_a_new_one(shards):
    script = """
        import sys
        from replay_server import Server, Table
        tables = [Table("t"), Table("other"), Table("empty")]
        with Server(tables, shards=int(sys.argv[1])) as server:
            print(server.address, flush=True)
            input()
    """
    new = {
        "Offsets": {"view": Offsets({"action": range(2)})},
        "Streams": {"view": Streams(2)},
        "hindsight": {"view": hindsight()},
        "keys=True": {"view": Sequences(2, pad=True, keys=True)},
        "newest": {"newest": 1},
    }
    with start_released(script, shards) as old:
        address = old.stdout.readline().strip()
        with Actor(address) as actor, Learner(address) as learner:
            actor.insert_episode("t", with_goals(0, 2))
            actor.insert_episode("other", with_goals(10, 1) | {"extras": {"more": np.ones(1)}})
            actor.flush()
            for name, options in new.items():
                for method in ("sample", "batches"):
                    for table in ("t", "empty", {"other": 1, "t": 1}):
                        with raises_naming(InvalidInputError, name, "version 1", "upgrade"):
                            draw(learner, method, table, 2, 1, **options)

            batch = learner.sample({"t": 1, "other": 1}, 2, fields=["action"])  # It needs no shard.
            assert batch.data["action"].tolist() in ([0, -10], [-1, -10])
            with raises_naming(InvalidInputError, "reward", "mutable"):
                learner.update(batch.tables, batch.keys, {"reward": np.ones(2)})
        old.communicate("\n")


@pytest.mark.slow
def test_an_old_client_is_refused_only_by_the_tables_that_it_would_misread():
    script = """
        import sys
        import numpy as np
        from replay_client import Actor, InvalidInputError, Learner
        from replay_client.reading import read_pages
        one = np.ones(1)
        episode = dict(obs=np.ones(2), action=one, reward=one, terminated=[True], truncated=[False])

        def play(writer):
            writer.reset(0)
            writer.step(0, 0, 0, True, False)

        with Actor(sys.argv[1]) as actor, Learner(sys.argv[1]) as learner:
            for table in ("text", "ragged", "jpeg"):
                for call in (
                    lambda: actor.insert(table, 1),
                    lambda: actor.insert_batch(table, one),
                    lambda: actor.insert_episode(table, episode),
                    lambda: play(actor.writer(table)),
                    lambda: learner.sample(table, 1, timeout=20),
                    lambda: next(learner.batches(table, 1, timeout=20)),
                    lambda: learner.last(table, timeout=20),
                    lambda: list(read_pages(learner, table, 0)),
                ):
                    try:
                        print("returned", call())
                    except InvalidInputError as error:
                        print(error)
            actor.insert("plain", 7)
            actor.flush()
            print(learner.sample("plain", 1).data, [learner.info(t).size for t in learner.tables()])
    """
    tables = [Table("text"), Table("ragged", ragged=[""]), Table("jpeg", jpeg=[""]), Table("plain")]
    with Server(tables) as server, Actor(server.address) as actor:
        actor.insert("text", "a")
        actor.insert("ragged", [1])
        actor.flush()
        *refusals, last = run_released(script, server.address).splitlines()
    assert len(refusals) == 24
    for refusal in refusals:
        assert_names(refusal, "version 2", "version 1", "upgrade")
    assert last == "[7] [1, 1, 0, 1]"


@pytest.mark.parametrize("first", ["theirs", "ours"])
def test_a_program_may_have_a_replay_proto_of_its_own(first):
    script = """
        import sys
        from google.protobuf import descriptor_pb2, descriptor_pool

        def theirs():
            for name, package in [("replay.proto", "replay.v1"), ("standard.proto", "mine")]:
                file = descriptor_pb2.FileDescriptorProto(name=name, package=package)
                file.message_type.add(name="Tensor")
                descriptor_pool.Default().AddSerializedFile(file.SerializeToString())

        def ours():
            import replay_client, replay_server

        for load in (theirs, ours) if sys.argv[1] == "theirs" else (ours, theirs):
            load()
        print("both")
    """
    assert run_python(script, first) == "both\n"
