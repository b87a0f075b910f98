"""A shard's weights, as clients that speak the protocol by hand see them."""

import concurrent.futures
import contextlib
import itertools
import shutil
import threading
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

from replay_client import Learner, ReplayError
from replay_common.connection import methods_of
from replay_common.limits import MIB
from replay_common.nests import infer
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.weights import Header, write_header, write_pieces
from replay_server import Server, Table
from replay_server.core.records import Code
from replay_server.storage.files import frame
from tests.support import PATIENCE, assert_names, children_of, eventually, raises_naming

pytestmark = pytest.mark.layouts(1)

VERSION = [("replay-protocol", "2")]
LARGE = 24 * MIB  # enough to be moved to a file, and more than a connection buffers


@contextlib.contextmanager
def calls(address):
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]  # so buffers stay small
    with grpc.insecure_channel(address, options) as channel:
        yield methods_of(channel)


def pieces_of(array):
    header = Header(time.time_ns() // 1000, infer(array, "weights"), {})
    return list(write_pieces(write_header(header), [array.tobytes()]))


def data_of(pieces):
    return b"".join(piece.data for piece in pieces)


def stalled_fetch(methods):
    pieces = methods["FetchWeights"](b"", PATIENCE, VERSION)
    return itertools.chain([next(pieces)], pieces)


def spills(shard, folder):
    """The files without names that a shard has open there."""
    paths = []
    for link in Path(f"/proc/{shard.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            paths.append(str(link.readlink()))
    return [path for path in paths if path.startswith(str(folder)) and path.endswith("(deleted)")]


def test_a_tie_is_sent_once_unless_the_client_states_no_version(server, learner):
    tied, other = np.random.default_rng(0).random(300_001), np.arange(3, dtype=np.int8)
    learner.publish([other, tied, other.copy(), tied, other])
    with calls(server.address) as methods:
        new = list(methods["FetchWeights"](b"", PATIENCE, VERSION))
        old = list(methods["FetchWeights"](b"", PATIENCE))
    assert {tie.leaf: tie.source for tie in new[0].header.ties} == {3: 1, 4: 0}
    assert data_of(new) == b"".join([other, tied, other])
    assert not old[0].header.ties
    assert data_of(old) == b"".join([other, tied, other, tied, other])


@pytest.mark.parametrize(
    ("ties", "size", "facts"),
    [
        ([(0, 1)], 32, ["earlier", "leaf 0 to leaf 1"]),
        ([(1, 1)], 32, ["earlier", "leaf 1 to leaf 1"]),
        ([(5, 0)], 40, ["5 leaves", "leaf 5 to leaf 0"]),
        ([(3, 0)], 32, ["weights[3]", "(1, 2)", "weights[0]", "(2,)"]),
        ([(4, 0)], 32, ["weights[4]", "float32", "weights[0]", "int32"]),
        ([(1, 0), (2, 1)], 24, ["weights[2]", "weights[1]", "tied itself"]),
        ([(2, 0), (2, 1)], 32, ["tied twice"]),
        ([(1, 0)], 40, ["32 bytes", "got 40"]),
    ],
)
def test_a_bad_tie_is_refused_and_changes_nothing(server, actor, learner, ties, size, facts):
    version = learner.publish(1.0)
    leaves = [np.int32([0, 0])] * 3 + [np.int32([[0, 0]]), np.float32([0, 0])]
    start = write_header(Header(version + 1, infer(leaves, "weights"), {}))
    piece = pb.WeightsPiece.FromString(start)
    piece.header.ties.extend(pb.WeightsPiece.Tie(leaf=leaf, source=to) for leaf, to in ties)
    piece.data = bytes(size)
    with calls(server.address) as methods, pytest.raises(grpc.RpcError) as caught:
        methods["Publish"](iter([piece.SerializeToString()]), PATIENCE, VERSION)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert_names(caught.value.details(), *facts)
    assert actor.weights() == (version, 1.0)


@pytest.mark.parametrize("change", ["short", "long", "no header", "empty"])
def test_a_file_whose_sound_records_are_not_whole_weights_is_damaged(tmp_path, change):
    Server([Table("t")], data_dir=tmp_path).stop()
    first, last = pieces_of(np.ones(3 * MIB, np.uint8))
    pieces = {"short": [first], "long": [first, last, last], "no header": [last], "empty": []}
    with (tmp_path / "shard-0" / "weights").open("wb") as file:
        for piece in pieces[change]:
            file.writelines(frame(Code.WEIGHTS, [piece]))
        file.writelines(frame(Code.END, []))
    with raises_naming(ReplayError, "weights is damaged"):
        Server([Table("t")], data_dir=tmp_path)


def test_slow_fetches_finish_their_own_versions_from_files_that_then_go(tmp_path):
    versions = [np.random.default_rng(seed).integers(2**62, size=LARGE // 8) for seed in range(4)]
    others = set(children_of())
    with Server([Table("t")], data_dir=tmp_path) as server, Learner(server.address) as learner:
        [shard] = set(children_of()) - others
        with calls(server.address) as methods:
            fetches = []
            for each in versions:
                learner.publish(each)
                fetches.append(stalled_fetch(methods))
            assert len(spills(shard, tmp_path)) == 2  # and the other two are in memory
            for each, fetch in zip(versions[1:], fetches[1:], strict=True):
                assert data_of(fetch) == each.tobytes()
            eventually(lambda: len(spills(shard, tmp_path)) == 1)
        eventually(lambda: not spills(shard, tmp_path))  # the first fetch's client has left


def test_a_slow_fetch_finishes_although_no_file_can_be_written(tmp_path, capfd):
    with (
        Server([Table("t")], data_dir=tmp_path / "data") as server,
        Learner(server.address) as learner,
        calls(server.address) as methods,
    ):
        learner.publish(np.ones(LARGE, np.uint8))
        fetch = stalled_fetch(methods)
        shutil.move(tmp_path / "data", tmp_path / "away")
        learner.publish(1.0)
        learner.publish(2.0)
        shutil.move(tmp_path / "away", tmp_path / "data")
        assert data_of(fetch) == b"\1" * LARGE
    assert "older weights stay in memory" in capfd.readouterr().err


def test_publishers_at_once_all_succeed_and_the_newest_is_whole(server, actor):
    def publish(value):
        with Learner(server.address) as learner:
            return learner.publish(np.full(LARGE // 4, value, np.uint8))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        versions = list(pool.map(publish, range(4)))
    version, fetched = actor.weights()
    assert version == max(versions)
    assert fetched.min() == fetched.max() and versions[fetched[0]] == version


@contextlib.contextmanager
def publisher_with_the_turn(address):
    """It has sent more than a connection buffers, so the shard is reading it."""
    sent, ended = threading.Event(), threading.Event()

    def pieces():
        yield from pieces_of(np.zeros(2 * LARGE, np.uint8))[:-1]
        sent.set()
        ended.wait()

    with calls(address) as methods:
        call = methods["Publish"].future(pieces(), PATIENCE, VERSION)
        try:
            assert sent.wait(PATIENCE)
            yield call
        finally:
            ended.set()


def test_a_publisher_that_leaves_gives_up_its_turn(server, actor, learner):
    with publisher_with_the_turn(server.address) as call:
        call.cancel()
        assert (learner.publish(3.0), 3.0) == actor.weights()


@pytest.mark.slow
def test_a_silent_publisher_loses_its_turn_to_one_that_waits(server, actor, learner):
    with publisher_with_the_turn(server.address) as call:
        assert (learner.publish(4.0), 4.0) == actor.weights()
        assert_names(call.exception().details(), "10 s", "another publisher", "again")
