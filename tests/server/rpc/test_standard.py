"""gRPC's health and reflection services, on a server that has a token."""

import grpc
import pytest
from google.protobuf import descriptor_pool

from replay_common.connection import SERVICE
from replay_server.rpc.standard import HEALTH, MAX_WATCHES
from tests.support import PATIENCE, eventually
from tests.support.calls import REFLECTION, dial, reflect, reflected_file

# The standard's own bytes, so that a slip in our copy of its messages would show.
SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x03"


def about(service):
    return b"\x0a" + bytes([len(service)]) + service.encode()


@pytest.fixture
def channel(locked):
    with dial(locked.address) as channel:
        yield channel


@pytest.mark.parametrize("service", ["", SERVICE.full_name])
def test_health_needs_no_token_and_no_data(channel, service):
    assert channel.unary_unary(f"/{HEALTH}/Check")(about(service), PATIENCE) == SERVING
    assert next(channel.unary_stream(f"/{HEALTH}/Watch")(about(service), PATIENCE)) == SERVING


def test_health_lists_the_services_that_it_knows(channel):
    listed = channel.unary_unary(f"/{HEALTH}/List")(b"", PATIENCE)
    pairs = [about(service) + b"\x12\x02" + SERVING for service in ("", SERVICE.full_name)]
    first, second = (b"\x0a" + bytes([len(pair)]) + pair for pair in pairs)
    assert listed in (first + second, second + first)


def test_the_health_of_an_unknown_service(channel):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"/{HEALTH}/Check")(about("other"), PATIENCE)
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    assert next(channel.unary_stream(f"/{HEALTH}/Watch")(about("other"))) == SERVICE_UNKNOWN


@pytest.mark.slow
@pytest.mark.parametrize("raw", [b"\xff\xff", about("a") * 2000], ids=["broken", "long"])
def test_a_bad_health_request_is_refused(channel, raw):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"/{HEALTH}/Check")(raw, PATIENCE)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.slow
def test_watches_are_limited_and_leave_checks_alone(channel):
    watch, held = channel.unary_stream(f"/{HEALTH}/Watch"), []

    def admitted():
        try:
            held.append(watch(b"", PATIENCE))
            return next(held[-1]) == SERVING
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert f"{MAX_WATCHES:,}" in error.details()
            return False

    for _ in range(MAX_WATCHES):
        eventually(admitted)  # those of earlier tests may still be ending
    assert not admitted()
    assert channel.unary_unary(f"/{HEALTH}/Check")(b"", PATIENCE) == SERVING
    for call in held:
        call.cancel()
    eventually(admitted)


@pytest.mark.parametrize("path", REFLECTION)
def test_reflection_lists_the_services(channel, path):
    listed = reflect(channel, path, list_services="").services.service
    assert {service.name for service in listed} == {SERVICE.full_name, HEALTH}


@pytest.mark.parametrize(
    "symbol", ["replay.v1.Replay", "replay.v1.Replay.Insert", "replay.v1.View.Sequences"]
)
def test_reflection_gives_the_file_that_holds_a_symbol(channel, symbol):
    file = reflected_file(channel, file_containing_symbol=symbol)
    assert file.SerializeToString() == SERVICE.file.serialized_pb
    assert reflected_file(channel, file_by_filename=file.name) == file


def test_reflection_describes_health_under_its_standard_names(channel):
    pool = descriptor_pool.DescriptorPool()
    pool.Add(reflected_file(channel, file_containing_symbol=HEALTH))
    check = pool.FindServiceByName(HEALTH).methods_by_name["Check"]
    assert check.output_type.full_name == "grpc.health.v1.HealthCheckResponse"
    listed = pool.FindServiceByName(HEALTH).methods_by_name["List"].output_type
    entry = listed.fields_by_name["statuses"].message_type
    assert entry.fields_by_name["value"].message_type == check.output_type


@pytest.mark.parametrize(
    "question", [{"file_containing_symbol": "absent"}, {"file_by_filename": "absent.proto"}, {}]
)
def test_reflection_says_what_it_does_not_know(channel, question):
    assert reflect(channel, **question).error.error_code == grpc.StatusCode.NOT_FOUND.value[0]
