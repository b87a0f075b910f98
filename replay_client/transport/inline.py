"""The transport for a shard in this process."""

import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from replay_client.transport.connection import NoAnswerError, error_for, response_type
from replay_common import inline
from replay_common.arrays import Rows
from replay_common.connection import Access
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame


class InlineConnection:
    transport = "inline"

    def __init__(self, address: str, access: Access) -> None:
        if (shard := inline.shards.get(address)) is None:
            raise InvalidInputError(
                f"{address} is no server of this process: it has stopped, or another process made "
                f"it. For a forked or spawned process, start a Server without in_process=True, "
                f"and give its address to the clients or the drop-in buffer"
            )
        self._shard, self._address, self._token = shard, address, access.token
        self._calls: set[_Call] = set()

    def described(self, reply: pb.DescribeResponse) -> None:
        pass

    def call(self, method: str, request: Any, timeout: float | None = None) -> Future[Any]:
        """It needs no timeout, since the shard can't be lost or frozen without its client."""
        return self.upload(method, [request.SerializeToString()])

    def upload(self, method: str, requests: Iterable[bytes]) -> Future[Any]:
        call = self._finished(method, requests)
        future: Future[Any] = Future()

        def finish(_: object) -> None:
            if future.set_running_or_notify_cancel():
                try:
                    [(response, _)] = list(call) or [(None, [])]
                    if response is None:
                        raise NoAnswerError("the client was closed")
                    future.set_result(response)
                except ReplayError as error:
                    future.set_exception(error.with_traceback(None))

        future.add_done_callback(lambda _: call.cancel())
        call.ended.add_done_callback(finish)
        return future

    def download(self, method: str, request: Any) -> "_Responses":
        return _Responses(self._finished(method, [request.SerializeToString()]))

    def stream(self, method: str, may_wait: bool = False) -> "_Call":
        self._calls.add(call := _Call(self._shard, method, self._token, self._address))
        call.ended.add_done_callback(lambda _: self._calls.discard(call))
        return call

    def close(self) -> None:
        for call in self._calls.copy():
            call.cancel()

    def pause(self) -> Callable[[], None]:
        return lambda: None

    def _finished(self, method: str, requests: Iterable[bytes]) -> "_Call":
        """A call that has had all its requests."""
        call = self.stream(method)
        for request in (*requests, None):
            call.put(request)
        return call


class _Call:
    def __init__(
        self, shard: inline.InlineShard, method: str, token: str | None, address: str
    ) -> None:
        self._kind, self._address = response_type(method), address
        responses = self._responses = queue.SimpleQueue[tuple[Any, list[Rows]] | None]()
        call = shard.open(method, token, lambda *response: responses.put(response))
        self.put, self.ended = call.put, call.ended
        self.ended.add_done_callback(lambda _: responses.put(None))

    def send(self, request: Frame) -> None:
        self.put(b"".join(request.buffers))

    def __iter__(self) -> Iterator[tuple[Any, list[Rows]]]:
        for response, attachments in iter(self._responses.get, None):
            yield (
                self._kind.FromString(response) if type(response) is bytes else response,
                attachments,
            )
        if not self.ended.cancelled() and (ending := self.ended.result())[0]:
            raise error_for(*ending, self._address)

    def cancel(self) -> None:
        self.ended.cancel()


class _Responses:
    def __init__(self, call: _Call) -> None:
        self._call, self.cancel = call, call.cancel

    def __iter__(self) -> Iterator[Any]:
        return (response for response, _ in self._call)
