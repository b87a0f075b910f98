"""The tokens, checked on every call but the health check, before any of its message is parsed."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from replay_common.connection import SERVICE
from replay_server.rpc.routing import Context
from replay_server.rpc.standard import HEALTH

_OPEN_TO_ALL = f"/{HEALTH}/"  # Kubernetes' probes carry no token
_FOR_ADMINS = {
    f"/{SERVICE.full_name}/{method}" for method in ("Change", "SaveCheckpoint", "ListCheckpoints")
}


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str | None, admin_token: str | None) -> None:
        self._token, self._admin_token = token, admin_token

    def fault(self, method: str, given: str) -> str | None:
        is_open = self._token is None and self._admin_token is None
        if is_open or method.startswith(_OPEN_TO_ALL) or _shows(given, self._admin_token):
            return None
        if method not in _FOR_ADMINS:
            if self._token is None or _shows(given, self._token):
                return None
            fault = "the token is wrong" if given else "the server wants a token"
            return f"{fault}: set REPLAY_TOKEN, or pass token= or --token-file"
        if self._admin_token is None:
            return (
                "this call needs an admin token, and the server has none: start it with "
                "REPLAY_ADMIN_TOKEN, --admin-token-file or admin_token="
            )
        return (
            "this call needs the admin token: set REPLAY_ADMIN_TOKEN, or pass it as token= or "
            "with --token-file"
        )

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        if (fault := self.fault(handler_call_details.method, given)) is None:
            return await continuation(handler_call_details)

        async def refuse(_: Any, context: Context) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, fault)

        # As a stream, whatever the call's own kind, so that gRPC does not wait for its message.
        return grpc.stream_stream_rpc_method_handler(refuse)


def _shows(given: str, token: str | None) -> bool:
    return token is not None and hmac.compare_digest(_digest(given), _digest(f"Bearer {token}"))


def _digest(text: str) -> bytes:
    """Of one length, so that the comparison's time tells nothing of the token's."""
    return hashlib.sha256(text.encode(errors="replace")).digest()
