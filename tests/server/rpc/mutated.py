"""Gives a shard's handlers requests that are changed as some bytes say. Fuzzers share this."""

import asyncio
import contextlib
import copy
import functools

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from replay_client import Episodes, Offsets, ReplayError, Sequences, Streams, Transitions
from replay_client.drawing.assemble import Round, assemble
from replay_common.nests import infer
from replay_common.views.choice import choose
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.drawn import read_drawn
from replay_common.wire.draws import write_view
from replay_common.wire.inserts import write_updates
from replay_common.wire.schemas import write_schema
from replay_common.wire.weights import Header, write_header, write_pieces
from replay_server import Table
from tests.server.core import twin
from tests.server.core.columns import values
from tests.server.storage.inline import Traffic, handlers_of, serve_tables
from tests.support import KINDS

METHODS = ["insert", "sample", "declare", "update_priorities", "read", "publish", "gossip"]
METHODS += ["write_back"]  # which is update_priorities with fields
WIDTHS = [twin.WithGoal(twin.LARGE), twin.WithGoal(twin.VARIED)]
VIEWS = [
    Transitions(2, 0.5, 2),
    Sequences(2, pad=True, past=1, keys=True),
    Episodes(),
    Offsets({"obs.frame": [-1, 0], "action": range(3), "terminated": 0}),
    Streams(5),
]
EDGES = [0, 1, 2, 3, 16, 17, 255, 2048, 2**16, 2**31 - 1, 2**31, 2**62, 2**63 - 1, 2**64 - 1]
EDGES_BELOW_0 = [-1, -2, -12, -(2**14), -(2**31)]
REALS = [0.0, -1.0, 0.5, 1e308, float("inf"), float("nan")]
WORDS = [
    "",
    "t",
    "obs",
    "obs.frame",
    "frame",
    "id",
    "mask",
    "reward",
    "truncated",
    "final",
    "bool",
    "int64",
    "uint8",
    "float32",
    "float64",
    "bfloat16",
    "object",
    "a\x00",
]


class Stream:
    """As much of a gRPC context as the handlers use."""

    def __init__(self, requests):
        self._requests, self.responses = iter(requests), []

    def invocation_metadata(self):
        return [("replay-protocol", "2")]

    async def read(self):
        return next(self._requests, grpc.aio.EOF)

    async def write(self, response):
        self.responses.append(response)


@functools.cache
def sound_requests(spec, width):
    """The requests of one call, for each of METHODS."""
    traffic, updates = Traffic(width, 0), pb.Updates()
    schema = write_schema(traffic.schema)
    opening = pb.InsertRequest.Open(table="t", schema=schema, writer=1)
    writes = [traffic.request(1, spec) for _ in range(4)]
    writes[0].open.CopyFrom(opening)
    write_updates(updates, np.arange(5), {None: np.ones(5)})
    written, mutable = pb.Updates(), values(np.arange(5), np.arange(5), width)
    numbers = traffic.schema.numbers
    fields = {numbers[part][0]: mutable[part] for part in spec.mutable}
    write_updates(written, np.arange(5), fields)
    draws = [
        pb.SampleRequest(
            updates=written if number % 2 else updates,
            draw=pb.Draw(view=write_view(view), count=2, newest=number // 2 * 4),
        )
        for number, view in enumerate([*VIEWS, twin.goals("future", width)])
    ]
    draws[0].open.table = "t"
    draws[1].draw.fields.extend(["obs.frame", "mask"])
    header = Header(1, infer({"w": np.ones(2), "tied": np.ones(2)}, "weights"), {1: 0})
    [piece] = write_pieces(write_header(header), [np.ones(2).tobytes()])
    news = pb.News(cluster="inline", tables={"t": pb.News.Table(inserted=[1], sampled=[1])})
    return {
        "insert": writes,
        "sample": draws,
        "declare": [pb.DeclareRequest(table="t", proposal=schema)],
        "update_priorities": [pb.UpdatePrioritiesRequest(table="t", updates=updates)],
        "write_back": [pb.UpdatePrioritiesRequest(table="t", updates=written)],
        "read": [pb.ReadRequest(table="t", start=1, stop=9)],
        "publish": [pb.WeightsPiece.FromString(piece)],
        "gossip": [news],
    }


def mutate(message, choices):
    """Walks down to some field, and sets it to a value that is likely to be an edge."""
    fields = [field for field, _ in message.ListFields()]
    if not fields or next(choices) < 24:
        fields = message.DESCRIPTOR.fields
    if not fields:
        return
    field, pick = fields[next(choices) % len(fields)], next(choices)
    old = getattr(message, field.name)
    if pick < 12:
        return message.ClearField(field.name)
    if field.message_type is not None:
        if hasattr(old, "values"):
            old = old["t"] if field.name == "tables" else old[0]
        elif hasattr(old, "add"):
            old = old[pick % len(old)] if len(old) and pick > 30 else old.add()
        return mutate(old, choices)
    with contextlib.suppress(TypeError, ValueError):  # out of the field's range
        if not hasattr(old, "append"):
            setattr(message, field.name, _value(field, old, choices))
        elif len(old) and pick > 40:
            old[pick % len(old)] = _value(field, old[pick % len(old)], choices)
        else:
            old.append(_value(field, b"", choices))


def _value(field, old, choices):
    pick = next(choices)
    if field.type == field.TYPE_BYTES:
        place = (next(choices) * 256 + next(choices)) % (len(old) + 1)
        word = (
            EDGES[pick % len(EDGES)].to_bytes(8, "little") if pick & 64 else bytes([next(choices)])
        )
        place -= place % len(word)
        return old[:place] + (word + old[place + len(word) :] if pick > 8 else b"")
    options = {field.TYPE_STRING: WORDS, field.TYPE_DOUBLE: REALS, field.TYPE_BOOL: [False, True]}
    picks = options.get(field.type, EDGES + EDGES_BELOW_0 * (field.type == field.TYPE_SINT32))
    return picks[pick % len(picks)]


def check_mutation(data):
    """For a fuzzer, whose bytes also choose the table and the call."""
    if len(data) >= 3:
        kind, method = KINDS[data[0] % len(KINDS)], METHODS[data[1] % len(METHODS)]
        width = WIDTHS[data[0] % len(WIDTHS)]
        check_call(kind, method, functools.partial(mutated, data[2:]), width)


def check_call(kind, method, change, width=WIDTHS[0]):
    """Sends `change(sound requests)`, a list of bytes, and returns the reasons of any refusals.

    Only a refusal may come of any request, and others' batches must stay whole after it.
    """
    return asyncio.run(_check(kind, method, change, width))


async def _check(kind, method, change, width):
    mutable = ["action"] if width == twin.VARIED else ["action", "extras"]
    table = Table("t", kind, 12, mutable=mutable, **twin.settings(width))
    async with serve_tables(table) as tables:
        served, handlers = tables.served["t"], handlers_of(tables)
        peers = handlers._gossip
        calls = sound_requests(served.spec, width)
        requests = copy.deepcopy(calls[method])
        if method not in ("insert", "declare"):
            await handlers.insert(Stream(serialized(calls["insert"])))
        if method in ("sample", "write_back"):  # so that the keys are of steps that are held
            keys = served.table.keys.of(served.table.inserted - np.arange(5))
            for request in requests:
                request.updates.keys.data = keys.tobytes()
        if method == "gossip":
            requests[0].quoted = peers._password
        raws = change(requests)
        async with peers.gossiping():
            try:
                responses = await _call(handlers, method, type(requests[0]), raws)
                refusals = [each.refusal.reason for each in responses if each.HasField("refusal")]
            except (ReplayError, DecodeError) as error:
                refusals = [str(error)]
        for view in VIEWS if served.table.schema.episodic else ():
            request = pb.SampleRequest(draw=pb.Draw(view=write_view(view), count=3, chunks=True))
            request.open.table = "t"
            [response] = await _call(handlers, "sample", None, [request.SerializeToString()])
            assert not response.HasField("refusal"), response.refusal
            if response.HasField("drawn"):
                _check_batch(read_drawn(response.drawn), view)
        return refusals


def _check_batch(drawn, view):
    assert ((drawn.probabilities > 0) & (drawn.probabilities <= 1 + 1e-9)).all()
    try:
        [batch] = assemble(Round([drawn], np.arange(3), choose(view, drawn.schema, ()), 1), None)
        batch.finish(0.4)
    except ReplayError as error:  # A shard reads no more of a picture than its header.
        assert "a stored JPEG can't be decoded" in str(error)


def serialized(messages):
    return [each.SerializeToString() for each in messages]


def mutated(data, messages):
    choices, raws = iter(data[1:]), serialized(messages)
    if data[0] < 32:  # the bytes themselves, or a part of them
        place = int.from_bytes(data[1:3]) % len(raws[0]) if data[0] % 2 else 0
        return [raws[0][:place] + data[3:] + raws[0][place + len(data[3:]) :], *raws[1:]]
    for pick in choices:
        with contextlib.suppress(StopIteration):
            mutate(messages[pick % len(messages)], choices)
    return serialized(messages)


async def _call(handlers, method, request_type, raws):
    stream = Stream(raws)
    if method in ("insert", "sample", "publish"):
        await getattr(handlers, method)(stream)
    else:
        handler = getattr(handlers, "update_priorities" if method == "write_back" else method)
        await handler(request_type.FromString(raws[0]), stream)
    kind = pb.InsertResponse if method == "insert" else pb.SampleResponse
    responses = list(map(kind.FromString, stream.responses))
    for response in responses:
        failed = response.HasField("refusal") and response.refusal.code == pb.Refusal.INTERNAL
        assert not failed, response.refusal.reason
    return responses
