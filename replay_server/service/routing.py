"""Connects the service's calls to the methods that answer them, and their errors to statuses."""

import functools
import re
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from replay_client import InvalidInputError, ReplayError
from replay_client.cluster.shard import SERVICE
from replay_client.wire import replay_pb2 as pb
from replay_server.service.admission import Admission, CrowdedError
from replay_server.service.screening import screened

Context = grpc.aio.ServicerContext[Any, Any]
MAX_REASON = 2000  # characters; gRPC turns a long one into another error altogether


def route(handlers: object, admission: Admission) -> grpc.GenericRpcHandler:
    """A call such as UpdatePriorities goes to `handlers.update_priorities`.

    A handler of one request gets it parsed. A stream's handler reads bytes from its context, so
    that the journal can keep them as they came.
    """
    methods = {}
    for method in SERVICE.methods:
        handler = getattr(handlers, re.sub(r"(?<=.)([A-Z])", r"_\1", method.name).lower())
        request_type = None if method.client_streaming else getattr(pb, method.input_type.name)
        streams = [method.client_streaming, method.server_streaming]
        kind = "_".join("stream" if streaming else "unary" for streaming in streams)
        methods[method.name] = getattr(grpc, f"{kind}_rpc_method_handler")(
            _guarded(handler, request_type, admission),
            # A stream's errors surface in its handler. A lone request's would not, so it waits.
            request_deserializer=(
                None if request_type else functools.partial(screened, method.input_type)
            ),
            response_serializer=_serialized,
        )
    return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)


def _serialized(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


def _guarded(
    handler: Callable[..., Awaitable[Any]], request_type: Any, admission: Admission
) -> Any:
    @functools.wraps(handler)
    async def guarded(request: Any, context: Context) -> Any:
        try:
            with admission.call_from(context.peer()):
                if request_type is None:
                    return await handler(context)
                raw = screened(request_type.DESCRIPTOR, request)
                return await handler(request_type.FromString(raw), context)
        except CrowdedError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except (InvalidInputError, DecodeError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:MAX_REASON])
        except ReplayError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:MAX_REASON])

    return guarded
