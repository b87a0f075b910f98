"""Calls made with plain gRPC, as a client in another language would."""

import grpc
from google.protobuf import descriptor_pb2

from replay_client import Actor, Learner
from replay_client.transport.grpc import GrpcConnection
from replay_common.connection import Access
from replay_common.inline import is_inline
from replay_common.wire import replay_pb2 as pb
from replay_server.rpc.standard_pb2 import ReflectionRequest, ReflectionResponse
from tests.support import PATIENCE
from tests.support.keys import TOKEN

BEARER = [("authorization", f"Bearer {TOKEN}")]
REFLECTION = [
    f"/grpc.reflection.{v}.ServerReflection/ServerReflectionInfo" for v in ("v1", "v1alpha")
]


def dial(address):
    assert not is_inline(address), "gRPC would look it up as a host: mark the test `sockets`"
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def reflect(channel, path=REFLECTION[0], **question):
    call = channel.stream_stream(
        path, ReflectionRequest.SerializeToString, ReflectionResponse.FromString
    )
    [response] = call(iter([ReflectionRequest(**question)]), PATIENCE, BEARER)
    return response


def reflected_file(channel, **question):
    [file] = reflect(channel, **question).files.file_descriptor_proto
    return descriptor_pb2.FileDescriptorProto.FromString(file)


def reaches(address, index, *, token=None, tls=None):
    """Whether the shard at `address` can swap news with the shard of that index."""
    shard = GrpcConnection(address, Access(token, tls, PATIENCE))
    try:
        return index in shard.call("Describe", pb.DescribeRequest(probe=[index])).result().alive
    finally:
        shard.close()


def assert_works(address, **access):
    """Items written to two shards come back from both."""
    with Actor(address, **access) as actor:
        for item in range(8):
            actor.insert("replay", item)
    with Learner(address, **access) as learner:
        batch = learner.sample("replay", learner.info("replay").size, replace=False)
    assert set(batch.data.tolist()) == set(range(8))
    assert set((batch.keys % 2).tolist()) == {0, 1}
