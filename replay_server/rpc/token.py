"""The token, checked on every call but the health check, before any of its message is parsed."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from replay_server.rpc.routing import Context
from replay_server.rpc.standard import HEALTH

_OPEN_TO_ALL = f"/{HEALTH}/"  # Kubernetes' probes carry no token


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._digest = _digest(f"Bearer {token}")

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        is_open = handler_call_details.method.startswith(_OPEN_TO_ALL)
        if is_open or hmac.compare_digest(_digest(given), self._digest):
            return await continuation(handler_call_details)

        async def refuse(_: Any, context: Context) -> None:
            fault = "the token is wrong" if given else "the server wants a token"
            advice = "set REPLAY_TOKEN, or pass token= or --token-file"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{fault}: {advice}")

        # As a stream, whatever the call's own kind, so that gRPC does not wait for its message.
        return grpc.stream_stream_rpc_method_handler(refuse)


def _digest(text: str) -> bytes:
    """Of one length, so that the comparison's time tells nothing of the token's."""
    return hashlib.sha256(text.encode(errors="replace")).digest()
