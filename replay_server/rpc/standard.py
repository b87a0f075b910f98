"""gRPC's standard health and reflection services.

The libraries that offer them would narrow the range of protobuf versions that users can have.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.message import DecodeError, Message

from replay_common.connection import SERVICE
from replay_server.rpc.routing import Context
from replay_server.rpc.standard_pb2 import (
    HealthCheckRequest,
    HealthCheckResponse,
    HealthListRequest,
    HealthListResponse,
    ReflectionRequest,
    ReflectionResponse,
)

HEALTH = "grpc.health.v1.Health"
_REFLECTION = ["grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection"]
_HEALTHY = ("", SERVICE.full_name)  # the empty name stands for the whole server
MAX_WATCHES = 1024  # they need no token, and last as long as the caller likes
_MAX_REQUEST_BYTES = 4096

M = TypeVar("M", bound=Message)


def standard_services() -> list[grpc.GenericRpcHandler]:
    # Handlers parse for themselves, since gRPC would log a traceback for each bad message.
    def handler(kind: Callable[..., Any], serve: Callable[..., Any]) -> Any:
        return kind(serve, None, lambda response: response.SerializeToString())

    health = {
        "Check": handler(grpc.unary_unary_rpc_method_handler, _check),
        "List": handler(grpc.unary_unary_rpc_method_handler, _list),
        "Watch": handler(grpc.unary_stream_rpc_method_handler, _Watches().serve),
    }
    reflect = handler(grpc.stream_stream_rpc_method_handler, _Reflection().serve)
    services = {HEALTH: health} | {name: {"ServerReflectionInfo": reflect} for name in _REFLECTION}
    return [grpc.method_handlers_generic_handler(name, each) for name, each in services.items()]


async def _parsed(kind: type[M], raw: bytes, context: Context) -> M:
    if len(raw) <= _MAX_REQUEST_BYTES:
        with contextlib.suppress(DecodeError):
            return kind.FromString(raw)
    reason = f"expected a {kind.__name__} of at most {_MAX_REQUEST_BYTES:,} bytes"
    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)


async def _status(raw: bytes, context: Context) -> HealthCheckResponse:
    """A shard listens only once it is restored, and does not wait for its tables to fill."""
    request = await _parsed(HealthCheckRequest, raw, context)
    return HealthCheckResponse(
        status="SERVING" if request.service in _HEALTHY else "SERVICE_UNKNOWN"
    )


async def _check(raw: bytes, context: Context) -> HealthCheckResponse:
    if (response := await _status(raw, context)).status != HealthCheckResponse.SERVING:
        await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
    return response


async def _list(raw: bytes, context: Context) -> HealthListResponse:
    await _parsed(HealthListRequest, raw, context)
    serving = HealthCheckResponse(status="SERVING")
    return HealthListResponse(statuses=dict.fromkeys(_HEALTHY, serving))


class _Watches:
    def __init__(self) -> None:
        self._room = asyncio.Semaphore(MAX_WATCHES)

    async def serve(self, raw: bytes, context: Context) -> None:
        if self._room.locked():
            reason = f"health watches: the limit of {MAX_WATCHES:,} is reached"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        async with self._room:
            await context.write(await _status(raw, context))
            await asyncio.Event().wait()


class _Reflection:
    def __init__(self) -> None:
        self._pool = descriptor_pool.DescriptorPool()
        self._pool.AddSerializedFile(SERVICE.file.serialized_pb)
        self._pool.Add(_health_file())

    async def serve(
        self, requests: AsyncIterator[bytes], context: Context
    ) -> AsyncIterator[ReflectionResponse]:
        async for raw in requests:
            request = await _parsed(ReflectionRequest, raw, context)
            response = ReflectionResponse(original_request=request)
            try:
                self._answer(request, response)
            except KeyError:
                response.error.error_code = grpc.StatusCode.NOT_FOUND.value[0]
                response.error.error_message = "not found"
            yield response

    def _answer(self, request: ReflectionRequest, response: ReflectionResponse) -> None:
        match request.WhichOneof("question"):
            case "list_services":
                for name in (SERVICE.full_name, HEALTH):
                    response.services.service.add(name=name)
                return
            case "all_extension_numbers_of_type":
                response.extensions.base_type_name = request.all_extension_numbers_of_type
                return
            case "file_by_filename":
                file = self._pool.FindFileByName(request.file_by_filename)
            case "file_containing_symbol":
                symbol = request.file_containing_symbol
                service = symbol.rpartition(".")[0]  # the pool doesn't look methods up
                is_method = service in (SERVICE.full_name, HEALTH)
                file = self._pool.FindFileContainingSymbol(service if is_method else symbol)
            case question:  # such as for an extension, of which there are none
                raise KeyError(question)
        response.files.file_descriptor_proto.append(file.serialized_pb)


def _health_file() -> descriptor_pb2.FileDescriptorProto:
    """The health messages under their standard names, so that grpcurl can call the service."""
    package, _, name = HEALTH.rpartition(".")
    file = descriptor_pb2.FileDescriptorProto(
        name="grpc/health/v1/health.proto", package=package, syntax="proto3"
    )
    for kind in (HealthCheckRequest, HealthCheckResponse, HealthListRequest, HealthListResponse):
        kind.DESCRIPTOR.CopyToProto(message := file.message_type.add())
        fields = [field for each in (message, *message.nested_type) for field in each.field]
        for field in fields:
            if field.type_name:
                field.type_name = field.type_name.replace(kind.DESCRIPTOR.file.package, package)
    service = file.service.add(name=name)
    for method, messages in {"Check": "Check", "List": "List", "Watch": "Check"}.items():
        service.method.add(
            name=method,
            input_type=f".{package}.Health{messages}Request",
            output_type=f".{package}.Health{messages}Response",
            server_streaming=method == "Watch",
        )
    return file
