"""Shards tell each other their counters and highest priorities."""

import asyncio
import contextlib
import hmac
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc

from replay_common.addresses import split_address
from replay_common.connection import Access, methods_of
from replay_common.errors import InvalidInputError
from replay_common.tls import handshake_fault, hang_up_advice, read_pems
from replay_common.wire import replay_pb2 as pb
from replay_server.config import ShardConfig
from replay_server.rpc.gossip_tls import trust_own_certificate
from replay_server.rpc.news import hear, tell
from replay_server.shard.served_table import ServedTable

log = logging.getLogger("replay_server")

_CALL_TIMEOUT = 1.5
# For each shard, so that the cluster's traffic grows with its size and not with the square.
_LEAST_PAUSE, _HEARTBEAT = 0.001, 0.25
_RETRY_PAUSE = 0.2
_USUAL_SILENCE = 10.0  # seconds: a shard that is starting is not worth a warning
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.INVALID_ARGUMENT)


class Gossip:
    def __init__(self, config: ShardConfig) -> None:
        self._config = config
        self._access = Access(config.token, config.tls, connect_timeout=10)
        self._options: list[tuple[str, Any]] = [*self._access.channel_options]
        tls, hosts = config.tls, {split_address(peer)[0] for peer in config.peers}
        if tls is not None and len(hosts) == 1:
            tls, options = trust_own_certificate(tls, *hosts)
            self._options += options
        self._credentials = None if tls is None else grpc.ssl_channel_credentials(*read_pems(tls))
        self._tables: dict[str, ServedTable] = {}
        others = [index for index in range(len(config.peers)) if index != config.index]
        self._hurried = {index: asyncio.Event() for index in others}
        self._heard = dict.fromkeys(others, time.monotonic())
        self._complaints: dict[int, set[str]] = {}  # since each last answered
        self._silent: set[int] = set()  # those that let a call time out, and would again
        # Counters only grow, and are saved. So one wrong message from a client would upset the
        # replay ratio for good, and the token, which clients have too, can't tell them from shards.
        self._password = secrets.token_bytes(16)
        self._passwords: dict[int, bytes] = {}  # the others', as they last told them

    def hurry(self) -> None:
        """There is news that should not wait for the next heartbeat."""
        for event in self._hurried.values():
            event.set()

    async def spread_if_seeded(self) -> None:
        """With a seed, news must not race the next request, so wait until the others have it."""
        if self._config.seed is not None:
            await self.probe(self._hurried.keys() - self._silent)

    async def answer(self, news: pb.News) -> pb.News:
        self._check_cluster(news)
        if news.sender in self._hurried:
            self._passwords[news.sender] = news.password[: len(self._password)]
        if hmac.compare_digest(news.quoted, self._password):
            self._hear(news)
        else:  # a first contact, or a client: ask the shard itself
            await self.probe([news.sender])
        return self._news()

    def _news(self) -> pb.News:
        news = pb.News(cluster=self._config.cluster)
        for name, table in self._tables.items():
            tell(table, news.tables[name])
        return news

    def _check_cluster(self, news: pb.News) -> None:
        if news.cluster != self._config.cluster:
            raise InvalidInputError("it is in another cluster: give all shards the same peers")

    def _hear(self, news: pb.News) -> None:
        self._check_cluster(news)
        for name, table in self._tables.items():
            if name in news.tables:
                hear(table, news.tables[name])

    async def probe(self, indexes: Iterable[int]) -> list[int]:
        """Those that answer now."""

        async def answers(index: int) -> bool:
            async with self._dial(index) as channel:  # a new one is in no back-off
                return await self._swap(index, methods_of(channel)["Gossip"])

        asked = sorted(set(indexes) & self._hurried.keys())
        answered = await asyncio.gather(*map(answers, asked))
        return [index for index, alive in zip(asked, answered, strict=True) if alive]

    @contextlib.asynccontextmanager
    async def gossiping(self, tables: dict[str, ServedTable]) -> AsyncIterator[None]:
        self._tables = tables
        for table in tables.values():
            table.on_news = self.hurry
        tasks = [asyncio.create_task(self._keep_in_touch(index)) for index in self._hurried]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_in_touch(self, index: int) -> None:
        hurried, shards = self._hurried[index], len(self._config.peers)
        async with self._dial(index) as channel:
            gossip = methods_of(channel)["Gossip"]
            while True:
                hurried.clear()
                if not await self._swap(index, gossip):
                    await asyncio.sleep(_RETRY_PAUSE)
                    continue
                await asyncio.sleep(_LEAST_PAUSE * shards)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT * shards):
                        await hurried.wait()

    async def _swap(self, index: int, gossip: Any) -> bool:
        news = self._news()
        news.sender, news.password = self._config.index, self._password
        news.quoted = self._passwords.get(index, b"")
        try:
            request = news.SerializeToString()
            self._hear(await gossip(request, timeout=_CALL_TIMEOUT, metadata=self._access.metadata))
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._silent.add(index)
            self._note_failure(index, error)
            return False
        except InvalidInputError as error:
            self._complain(index, str(error))
            return False
        self._heard[index] = time.monotonic()
        self._silent.discard(index)
        if self._complaints.pop(index, None):
            log.info("shard %d at %s answers again", index, self._config.peers[index])
        return True

    def _note_failure(self, index: int, error: grpc.aio.AioRpcError) -> None:
        details = (error.details() or "").rpartition("last error: ")[2]
        if error.code() in _REFUSALS:
            self._complain(index, details)
        elif fault := handshake_fault(details, split_address(self._config.peers[index])[0]):
            self._complain(index, fault)
        elif time.monotonic() - self._heard[index] > _USUAL_SILENCE:
            advice = hang_up_advice(details, self._config.tls)
            self._complain(index, advice or "no answer", f" ({details})")

    def _complain(self, index: int, why: str, details: str = "") -> None:
        if why not in (said := self._complaints.setdefault(index, set())):
            said.add(why)
            address = self._config.peers[index]
            log.warning("can't talk to shard %d at %s: %s%s", index, address, why, details)

    def _dial(self, index: int) -> grpc.aio.Channel:
        target = f"dns:///{self._config.peers[index]}"
        if self._credentials is None:
            return grpc.aio.insecure_channel(target, self._options)
        return grpc.aio.secure_channel(target, self._credentials, self._options)
