"""Connects the service's calls to the methods that answer them, and their errors to statuses."""

import asyncio
import functools
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from replay_common.connection import SERVICE
from replay_common.errors import (
    InvalidInputError,
    LeaseLostError,
    QueueEndedError,
    ReplayError,
    ReplayTimeoutError,
    TableDroppedError,
)
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.versions import (
    PROTOCOL,
    PROTOCOL_KEY,
    UnknownFieldError,
    refuse_unknown_fields,
)
from replay_server.rpc.connections import ConnectionLimits, TooManyCallsError
from replay_server.rpc.message_size import checked_size
from replay_server.storage.change_log import DiskError

Context = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)

log = logging.getLogger("replay_server")

# Bytes of UTF-8. gRPC may spell each as three, and past 8 KiB gives another error altogether.
_MAX_REASON = 2400
_CODES = {  # The first that fits counts.
    DiskError: pb.Refusal.NO_ROOM,
    LeaseLostError: pb.Refusal.LEASE_LOST,
    QueueEndedError: pb.Refusal.ENDED,
    ReplayTimeoutError: pb.Refusal.TIMED_OUT,
    InvalidInputError: pb.Refusal.INVALID,
    DecodeError: pb.Refusal.INVALID,
    Exception: pb.Refusal.INTERNAL,
}


def guarded_handlers(
    handlers: object, connections: ConnectionLimits, catch_up: Callable[[], Awaitable[None]]
) -> dict[str, Any]:
    """By the call's name. One such as UpdatePriorities goes to `handlers.update_priorities`.

    A handler of one request gets it parsed. A stream's handler reads bytes from its context, so
    that the journal can keep them as they came. All but other shards wait for `catch_up`.
    """
    found = {}
    for method in SERVICE.methods:
        handler = getattr(handlers, re.sub(r"(?<=.)([A-Z])", r"_\1", method.name).lower())
        request_type = None if method.client_streaming else getattr(pb, method.input_type.name)
        waits = None if request_type is pb.News else catch_up
        found[method.name] = _guarded(handler, request_type, connections, waits)
    return found


def route(handlers: Mapping[str, Any]) -> grpc.GenericRpcHandler:
    methods = {}
    for method in SERVICE.methods:
        streams = [method.client_streaming, method.server_streaming]
        kind = "_".join("stream" if streaming else "unary" for streaming in streams)
        methods[method.name] = getattr(grpc, f"{kind}_rpc_method_handler")(
            handlers[method.name], response_serializer=_serialized
        )
    return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)


def _serialized(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


def _guarded(
    handler: Callable[..., Awaitable[Any]],
    request_type: Any,
    connections: ConnectionLimits,
    catch_up: Callable[[], Awaitable[None]] | None,
) -> Any:
    @functools.wraps(handler)
    async def guarded(request: Any, context: Context) -> Any:
        try:
            with connections.call_from(context.peer()):
                if catch_up is not None:
                    await catch_up()
                if request_type is None:
                    return await handler(context)
                raw = checked_size(request_type.DESCRIPTOR, request)
                return await handler(parsed(request_type, raw), context)
        except TooManyCallsError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except TableDroppedError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, reason_for(error, context))
        except (InvalidInputError, DecodeError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason_for(error, context))
        except grpc.aio.InternalError:  # A write has found its client gone, which gRPC would log.
            raise asyncio.CancelledError from None
        except grpc.aio.BaseError:  # the call is over already
            raise
        except Exception as error:  # left to gRPC, it would look like a broken connection
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason_for(error, context))

    return guarded


def parsed(kind: type[M], raw: bytes) -> M:
    message = kind.FromString(raw)
    if kind is not pb.News:  # shards are upgraded one at a time, and must keep in touch meanwhile
        refuse_unknown_fields(message)
    return message


def refusal_for(error: Exception, context: Context, steps: int = 0) -> pb.Refusal:
    """For one request on a stream. Ending the stream would only have it sent again for ever."""
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    return pb.Refusal(code=code, reason=reason_for(error, context), steps=steps)


def reason_for(error: Exception, context: Context) -> str:
    """What to tell the client. An error that was not foreseen is logged too."""
    reason = str(error)
    if isinstance(error, UnknownFieldError):
        stated = dict(context.invocation_metadata() or ()).get(PROTOCOL_KEY)
        theirs = f"version {stated[:20]!s}" if stated else "a version that it doesn't state"
        reason = (
            f"this shard speaks version {PROTOCOL} of the protocol, in which {error}. The client "
            f"speaks {theirs}: upgrade the server"
        )
    elif not isinstance(error, ReplayError | DecodeError):
        log.error("a request failed", exc_info=error)
        reason = f"the shard failed: {error!r}"
    return shortened(reason)


def shortened(reason: str) -> str:
    return reason.encode(errors="backslashreplace")[:_MAX_REASON].decode(errors="ignore")
