"""A shard trusts nothing that it reads from its Unix socket."""

import contextlib
import mmap
import os
import random
import socket

import pytest

from replay_client import Actor, Learner
from replay_client.transport.grpc import GrpcConnection
from replay_common.connection import Access
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.draws import write_draw
from replay_common.wire.local import HEADER, HELLO, METHODS, Kind
from replay_server import Table
from tests.support import PATIENCE, SEED, eventually
from tests.support.shards import Shards
from tests.transports.rows import buffers_of, fill, is_whole


@pytest.fixture(scope="module")
def shards():
    with Shards([Table("t")], 1) as shards:
        with Actor(shards.addresses) as actor:
            fill(actor, "t")
        yield shards


@pytest.fixture(scope="module")
def door(shards):
    access = Access(None, None, PATIENCE)
    with contextlib.closing(GrpcConnection(shards.addresses[0], access)) as connection:
        return connection.call("Describe", pb.DescribeRequest()).result().door


def connect(door):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(PATIENCE)
    client.connect(f"\0{door.name}")
    return client


def message(request):
    return HEADER.pack(Kind.MESSAGE, 0, len(request)) + request


def sound_frames(door):
    opening = pb.SampleRequest(open=pb.SampleRequest.Open(table="t")).SerializeToString()
    draw = message(write_draw(None, 16, False, False, (), 0))
    return [HELLO.pack(door.ticket, METHODS.index("Sample")), message(opening), draw]


def assert_unharmed(shards):
    eventually(lambda: not buffers_of(shards.pid(0)))
    with Learner(shards.addresses) as learner:
        assert is_whole(learner.sample("t", 32, replace=False, timeout=PATIENCE))


def test_it_tells_nothing_to_a_client_without_the_ticket(door):
    _, *requests = sound_frames(door)
    for hello in HELLO.pack(bytes(16), 1), HELLO.pack(door.ticket, len(METHODS)):
        with connect(door) as client, contextlib.suppress(ConnectionResetError):
            client.sendall(b"".join([hello, *requests]))
            assert client.recv(1) == b""


def test_a_request_past_the_limit_is_refused_by_its_header(door):
    with connect(door) as client:
        client.sendall(sound_frames(door)[0] + HEADER.pack(Kind.MESSAGE, 0, 2**40))
        assert b"at most 285,212,672" in client.recv(1000)


def test_a_buffer_cannot_be_shrunk_and_scribbling_on_it_harms_nobody(shards, door):
    with connect(door) as client:
        client.sendall(b"".join(frames := sound_frames(door)))
        while not (descriptors := socket.recv_fds(client, 1 << 16, 4)[1]):
            pass
        with os.fdopen(descriptors[0], "r+b") as buffer:
            with pytest.raises(PermissionError):
                buffer.truncate(0)
            with mmap.mmap(buffer.fileno(), 0) as memory:
                memory[:] = os.urandom(len(memory))
                memory.madvise(mmap.MADV_REMOVE)
        returns = [HEADER.pack(Kind.RETURN, number, 0) for number in range(200)]
        client.sendall(b"".join([*returns, *returns, frames[-1]]))
        assert client.recv(1)
    assert_unharmed(shards)


def test_no_bytes_break_the_shard(shards, door, capfd):
    rng = random.Random(SEED)

    def any_frame():
        size = rng.choice([0, 0, 1, 50, 70_000, 2**32, 2**64 - 1])
        header = HEADER.pack(rng.randrange(8), rng.choice([0, 0, rng.randrange(99)]), size)
        return header + rng.randbytes(rng.choice([0, min(size, 70_000)]))

    for _ in range(int(os.environ.get("FUZZ_EXAMPLES", 150))):
        hello, *frames = sound_frames(door)
        hello = HELLO.pack(door.ticket, rng.choice([0, 1, 1, 1, 2]))
        frames += rng.choices([frames[-1], any_frame(), any_frame()], k=rng.randrange(5))
        data = bytearray(b"".join(frames))
        for _ in range(rng.randrange(3)):
            data[rng.randrange(min(len(data), 120))] = rng.randrange(256)
        with connect(door) as client, contextlib.suppress(ConnectionError):
            socket.send_fds(client, [hello], [client.fileno()] * rng.randrange(2))
            client.setblocking(False)
            client.send(data[: rng.choice([None, None, rng.randrange(len(data))])])
            client.settimeout(rng.choice([0.0001, 0.003]))
            with contextlib.suppress(TimeoutError):
                while client.recv(1 << 16):
                    pass
    assert_unharmed(shards)
    assert "Traceback" not in capfd.readouterr().err
