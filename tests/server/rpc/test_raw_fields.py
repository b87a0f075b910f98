"""Fields of any size, as a client that knows only replay.proto sends and reads them."""

import grpc
import numpy as np
import pytest
import simplejpeg

from replay_client import ReplayError
from replay_common.wire import replay_pb2 as pb
from tests.support import PATIENCE, assert_names, raises_naming
from tests.support.calls import dial

pytestmark = [
    pytest.mark.layouts(1),
    pytest.mark.table(ragged=["tokens"], jpeg=["camera"], max_bytes=100_000),
]

VERSION = [("replay-protocol", "2")]
LEAVES = {
    "text": {"kind": "TEXT"},
    "data": {"kind": "BYTES"},
    "tokens": {"kind": "RAGGED", "dtype": "int16", "shape": [2]},
    "camera": {"kind": "JPEG", "dtype": "uint8", "shape": [8, 16, 3], "jpeg_quality": 90},
}


def jpeg(height=8, width=16):
    return simplejpeg.encode_jpeg(np.full((height, width, 3), 100, np.uint8))


SOUND = {  # two items
    "text": {"blobs": ["é\0".encode()], "rows": b"\2"},
    "data": {"blobs": [b"\xff\0", b""]},
    "tokens": {"blobs": [b"\1\0\2\0" * 3, b""]},
    "camera": {"blobs": [jpeg(), jpeg()]},
}


def call(server, method, request, response_type):
    with dial(server.address) as channel:
        stream = channel.stream_stream(f"/replay.v1.Replay/{method}")
        [reply] = stream(iter([request.SerializeToString()]), PATIENCE, VERSION)
    return response_type.FromString(reply)


def insert(server, table, changes=(), leaves=LEAVES):
    schema = {"item": {"kind": "DICT", "children": [{"name": n, **leaves[n]} for n in leaves]}}
    columns = [
        column if "plain" in column else {"chunks": column}
        for column in (SOUND | dict(changes)).values()
    ]
    request = pb.InsertRequest(
        open={"table": table, "schema": schema}, steps={"count": 2, "columns": columns}
    )
    return call(server, "Insert", request, pb.InsertResponse).refusal


def test_each_type_goes_in_and_comes_out(server, table, learner):
    assert not insert(server, table).reason
    request = pb.SampleRequest(open={"table": table}, draw={"count": 2, "distinct": True})
    drawn = call(server, "Sample", request, pb.SampleResponse).drawn
    order, values = np.frombuffer(drawn.keys.data, np.int64).argsort(), []
    for output in drawn.outputs:
        chunks, rows = drawn.chunks[output.field], [b""]
        for blob, count in zip(chunks.blobs, chunks.rows or [1] * len(chunks.blobs), strict=True):
            rows += [blob] * count
        values.append([rows[n] for n in np.frombuffer(output.tensor.data, np.int64)[order]])
    assert values == [(each["blobs"] * 2)[:2] for each in SOUND.values()]

    batch = learner.sample(table, 2, replace=False)
    first = {name: values[batch.keys.argmin()] for name, values in batch.data.items()}
    assert (first["text"], first["data"]) == ("é\0", b"\xff\0")
    assert first["tokens"].tolist() == [[1, 2]] * 3
    assert (first["camera"] == 100).all()


def test_a_bad_value_is_refused_and_changes_nothing(server, table, learner):
    insert(server, table)
    before, half = learner.info(table), {"blobs": [b"", b"a" * 60_000]}
    for changes, facts in [
        ({"tokens": {"blobs": [b"", bytes(6)]}}, ["tokens", 6, 4]),
        ({"tokens": {"blobs": [bytes(4)]}}, ["tokens", 2, 1]),
        ({"tokens": {"blobs": []}}, ["tokens", 2, 0]),
        ({"tokens": {"blobs": [b"", b""], "rows": b"\2\0"}}, ["tokens", "at least one"]),
        ({"tokens": {"blobs": [b"", b""], "rows": b"\2"}}, ["tokens", "row counts"]),
        ({"tokens": {"plain": {"dtype": "int16", "shape": [2, 0, 2]}}}, ["tokens", "chunks"]),
        ({"text": {"blobs": [b"a", b"\xed\xb2\x80"]}}, ["text", "UTF-8"]),
        ({"text": {"blobs": [b"\xc3", b"\xa9"]}}, ["text", "UTF-8"]),
        ({"camera": {"blobs": [jpeg(), jpeg(16, 8)]}}, ["camera", "(16, 8, 3)"]),
        ({"camera": {"blobs": [jpeg(), jpeg()[:30]]}}, ["camera", "header"]),
        ({"camera": {"blobs": [jpeg(), b"\x89PNG"]}}, ["camera", "header"]),
        ({"data": {"blobs": [b"", bytes(100_001)]}}, ["max_bytes", 100_000]),
        ({"text": half, "data": half}, ["max_bytes", 100_000]),
    ]:
        refusal = insert(server, table, changes)
        assert (refusal.code, refusal.steps) == (pb.Refusal.INVALID, 2), facts
        assert_names(refusal.reason, *facts)
        assert learner.info(table) == before


def test_a_schema_that_cannot_be_held_is_refused(server, table):
    for name, change, facts in [
        ("tokens", {"kind": "LEAF"}, ["ragged"]),
        ("tokens", {"shape": [0]}, ["first axis"]),
        ("tokens", {"shape": [2**63, 2**63]}, ["limit"]),
        ("tokens", {"dtype": "object"}, ["dtype"]),
        ("camera", {"jpeg_quality": 0}, ["jpeg_quality"]),
        ("camera", {"shape": []}, ["HWC"]),
        ("camera", {"shape": [65_000, 65_000]}, ["limit"]),
        ("data", LEAVES["camera"], ["jpeg"]),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            insert(server, table, leaves=LEAVES | {name: LEAVES[name] | change})
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert_names(caught.value.details(), *facts)
    assert not insert(server, table).reason


def test_a_broken_picture_behind_a_sound_header_is_a_clear_error(server, table, learner):
    assert not insert(server, table, {"camera": {"blobs": [jpeg(), jpeg()[:200]]}}).reason
    with raises_naming(ReplayError, "camera", "JPEG", "decoded"):
        learner.sample(table, 2, replace=False)
    with raises_naming(ReplayError, "camera", "JPEG", "decoded"):
        next(learner.batches(table, 2, replace=False))
    assert learner.sample(table, 1, fields=["text"]).data["text"].tolist() == ["é\0"]
