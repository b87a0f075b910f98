"""Arrays are framed by hand, which must agree with protobuf."""

import numpy as np
import pytest

from replay_common.chunks import Chunks, pack
from replay_common.drawn import Drawn
from replay_common.nests import infer
from replay_common.schema import Schema
from replay_common.wire import replay_pb2 as pb
from replay_common.wire import tensors
from replay_common.wire.drawn import Attaching, read_drawn, write_compact, write_plain
from replay_common.wire.framing import serialized
from replay_common.wire.schemas import serialized_schema
from tests.support import assert_identical


def reparsed(drawn):
    framed = write_plain(pb.SampleResponse.DRAWN_FIELD_NUMBER, drawn)
    return pb.SampleResponse.FromString(serialized(pb.SampleResponse(), framed))


@pytest.mark.parametrize("edge", [0, 2**7, 2**14, 2**21])
def test_lengths_on_both_sides_of_a_longer_prefix(edge):
    for width in range(max(edge - 90, 0), edge + 2):
        schema = Schema({"item": infer(np.zeros(width, np.uint8), "item")})
        rows, keys, chances = np.full((1, width), 7, np.uint8), np.array([5]), np.array([0.5])
        expected = pb.SampleResponse(drawn=pb.Drawn(schema=serialized_schema(schema)))
        tensors.write_array(expected.drawn.outputs.add(name="item", field=0).tensor, rows)
        tensors.write_array(expected.drawn.keys, keys)
        tensors.write_array(expected.drawn.probabilities, chances)
        drawn = Drawn(schema, {("item", 0): rows}, {}, keys, chances)
        assert reparsed(drawn) == expected


def test_large_blobs_are_framed_as_protobuf_would_frame_them():
    blobs = [b"", b"a" * 127, b"b" * 128, b"c" * 20_000]
    sent = {0: Chunks(blobs, np.arange(1, 5)), 1: Chunks(blobs[:2], np.ones(2, int))}
    sent[200] = sent[0]
    schema = Schema({"item": infer((np.zeros(9),) * 201, "item")})
    got = reparsed(Drawn(schema, {}, sent, np.arange(2), np.ones(2)))
    assert got.drawn.schema == serialized_schema(schema)
    assert {n: (each.blobs[:], list(each.rows)) for n, each in got.drawn.chunks.items()} == {
        n: (each.blobs, each.rows.tolist()) for n, each in sent.items()
    }


@pytest.mark.parametrize("least_bytes", [1, 100, 10**9])
def test_the_compact_form_reads_as_the_plain_one_does(least_bytes):
    parts = np.zeros(3, np.float32), np.zeros(0), np.zeros(40, np.uint8), np.zeros(50, np.uint8)
    schema, rng = Schema({"item": infer(parts, "item")}), np.random.default_rng(0)

    def drawn():
        outputs = {
            ("item", 0): rng.integers(256, size=(3, 2, 12), dtype=np.uint8),
            ("mask", None): rng.random(3) < 0.5,
            ("item", 1): np.zeros((3, 0), np.uint8),
            ("item", 3): np.array([2, 0, 1]),
            ("item", 2): np.array([1, 1, 2]),
        }
        packed = {3: pack(np.arange(100, dtype=np.uint8).reshape(2, 50) // 50, [2])}
        packed[2] = Chunks([rng.bytes(40), rng.bytes(40)], np.ones(2, int))
        return Drawn(schema, outputs, packed, rng.integers(99, size=3), rng.random(3))

    for sent in drawn(), drawn():  # the second has the layout from the cache
        place, attaching = pb.SampleResponse.DRAWN_FIELD_NUMBER, Attaching(least_bytes, 9)
        framed, attachments = write_compact(place, sent, attaching)
        assert bool(attachments) == (least_bytes < 10**9)
        message = pb.SampleResponse.FromString(serialized(pb.SampleResponse(), framed))
        attached = [np.frombuffer(b"".join(each.buffers), np.uint8) for each in attachments]
        compact, plain = read_drawn(message.drawn, attached), read_drawn(reparsed(sent).drawn)
        for each in compact, plain, sent:
            each.unpack()
        for each in compact, plain:
            assert_identical(each.outputs, sent.outputs)
            assert_identical((each.keys, each.probabilities), (sent.keys, sent.probabilities))
