"""Shards tell each other their catalogues, counters and highest priorities."""

import asyncio
import contextlib
import hmac
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from pydantic import ValidationError

from replay_common.addresses import split_address
from replay_common.connection import Access, methods_of
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.tls import handshake_fault, hang_up_advice, read_pems
from replay_common.wire import replay_pb2 as pb
from replay_server.catalogue import Catalogue
from replay_server.rpc.gossip_tls import trust_own_certificate
from replay_server.rpc.news import hear, tell
from replay_server.shard.served_table import ServedTable
from replay_server.shard.tables import Tables

log = logging.getLogger("replay_server")

_CALL_TIMEOUT = 1.5
# For each shard, so that the cluster's traffic grows with its size and not with the square.
_LEAST_PAUSE, _HEARTBEAT = 0.001, 0.25
_RETRY_PAUSE = 0.2
_USUAL_SILENCE = 10.0  # seconds: a shard that is starting is not worth a warning
_APPLYING_WAIT = 1.0  # seconds, before an answer says that the shard is still busy with a change
# A shard that has stood still for so long may have let another's call time out.
_STANDSTILL, _TICK = 1.25, 0.25
_SPREAD_TIMEOUTS = 3  # in a row. A change can keep a shard from answering for a while.
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
)


class Gossip:
    def __init__(self, tables: Tables) -> None:
        self._tables, self._config = tables, (config := tables.config)
        self._access = Access(config.token, config.tls, connect_timeout=10)
        self._options: list[tuple[str, Any]] = [*self._access.channel_options]
        tls, hosts = config.tls, {split_address(peer)[0] for peer in config.peers}
        if tls is not None and len(hosts) == 1:
            tls, options = trust_own_certificate(tls, *hosts)
            self._options += options
        self._credentials = None if tls is None else grpc.ssl_channel_credentials(*read_pems(tls))
        others = [index for index in range(len(config.peers)) if index != config.index]
        self._hurried = {index: asyncio.Event() for index in others}
        self._heard = dict.fromkeys(others, time.monotonic())
        self._complaints: dict[int, set[str]] = {}  # since each last answered
        self._silent: set[int] = set()  # those that let a call time out, and would again
        # Counters only grow, and are saved. So one wrong message from a client would upset the
        # replay ratio for good, and the token, which clients have too, can't tell them from shards.
        self._password = secrets.token_bytes(16)
        self._passwords: dict[int, bytes] = {}  # the others', as they last told them
        self._digests: dict[int, bytes] = {}  # the same of their catalogues
        self._awake = -math.inf if others else math.inf  # when the loop was last seen to run
        self._catching_up: asyncio.Task[Any] | None = None
        self._may_join = tables.is_new  # whatever timeline the others are on

    @property
    def is_behind(self) -> bool:
        """Whether the shard may have missed a change, as when it has just started or was frozen."""
        return self._catching_up is not None or time.monotonic() - self._awake > _STANDSTILL

    async def catch_up(self) -> None:
        """Call this before any request, or a late clear could take steps that came after it."""

        async def ask_others() -> None:
            try:
                await self.ask_for_news()
            finally:
                self._awake, self._catching_up, self._may_join = time.monotonic(), None, False

        if self.is_behind:
            self._catching_up = self._catching_up or asyncio.create_task(ask_others())
            await asyncio.shield(self._catching_up)

    async def ask_for_news(self) -> None:
        await self.probe(self._hurried.keys() - self._silent)

    async def spread(self) -> dict[int, str]:
        """Waits until each live shard has applied the catalogue. Returns why the others haven't."""

        async def tell_of_change(index: int) -> str:
            timeouts = 0 if index in self._silent else _SPREAD_TIMEOUTS  # that it may yet cause
            while True:
                self._digests[index] = b""
                if (news := await self._swap_anew(index)) and not news.busy:
                    return news.trouble and f"can't apply the change yet: {news.trouble}"
                timeouts -= news is None
                if news is None and (timeouts <= 0 or index not in self._silent):
                    return "is out of reach, and will apply the change when it is back"

        others = list(self._hurried)
        reasons = zip(others, await asyncio.gather(*map(tell_of_change, others)), strict=True)
        return {index: why for index, why in reasons if why}

    def follow_tables(self) -> None:
        for served in self._drawn().values():
            served.on_news = self.hurry
        self.hurry()

    def hurry(self) -> None:
        """There is news that should not wait for the next heartbeat."""
        for event in self._hurried.values():
            event.set()

    async def spread_if_seeded(self) -> None:
        """With a seed, news must not race the next request, so wait until the others have it."""
        if self._config.seed is not None:
            await self.ask_for_news()

    async def answer(self, news: pb.News) -> pb.News:
        self._check_cluster(news)
        if news.sender in self._hurried:
            self._passwords[news.sender] = news.password[: len(self._password)]
        if hmac.compare_digest(news.quoted, self._password):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_APPLYING_WAIT):
                    await self._hear(news.sender, news)
        else:  # a first contact, or a client: ask the shard itself
            await self.probe([news.sender])
        return self._news(news.digest)

    def _drawn(self) -> dict[str, ServedTable]:
        served = self._tables.served.items()
        return {name: each for name, each in served if isinstance(each, ServedTable)}

    def _news(self, their_digest: bytes | None) -> pb.News:
        """The catalogue can be large, so it goes only to a shard that is known to have another."""
        tables, catalogue = self._tables, self._tables.catalogue
        news = pb.News(cluster=self._config.cluster, timeline=catalogue.timeline)
        news.digest, news.busy, news.trouble = catalogue.digest, tables.is_busy, tables.trouble
        if their_digest is not None and catalogue.digest not in (b"", their_digest):
            news.catalogue = catalogue.text
        for name, table in self._drawn().items():
            tell(table, news.tables[name])
        return news

    def _check_cluster(self, news: pb.News) -> None:
        if news.cluster != self._config.cluster:
            raise InvalidInputError("it is in another cluster: give all shards the same peers")

    async def _hear(self, index: int, news: pb.News) -> None:
        self._check_cluster(news)
        if news.timeline != self._tables.catalogue.timeline:
            if not self._may_join:
                raise InvalidInputError(
                    "one of the two shards was restored from a checkpoint, and the other was not: "
                    "start every shard with the same --restore"
                )
            await self._tables.update(lambda ours: ours.but(timeline=news.timeline))
        self._digests[index] = news.digest
        if news.catalogue and news.digest != self._tables.catalogue.digest:
            try:
                theirs = Catalogue.model_validate_json(news.catalogue)
            except ValidationError:
                raise InvalidInputError("its catalogue is from a later release") from None
            if self._tables.catalogue.merged(theirs) != self._tables.catalogue:
                await self._tables.update(lambda ours: ours.merged(theirs))
        for name, table in self._drawn().items():
            if name in news.tables:
                hear(table, news.tables[name])

    async def probe(self, indexes: Iterable[int]) -> list[int]:
        """Those that answer now."""
        asked = sorted(set(indexes) & self._hurried.keys())
        answers = await asyncio.gather(*map(self._swap_anew, asked))
        return [index for index, news in zip(asked, answers, strict=True) if news]

    async def _swap_anew(self, index: int) -> pb.News | None:
        async with self._dial(index) as channel:  # a new one is in no back-off
            return await self._swap(index, methods_of(channel)["Gossip"])

    @contextlib.asynccontextmanager
    async def gossiping(self) -> AsyncIterator[None]:
        """Enter this once the shard listens: what it doesn't hear now, it will be told."""
        await self.catch_up()
        tasks = [asyncio.create_task(self._keep_in_touch(index)) for index in self._hurried]
        tasks += [asyncio.create_task(self._stay_awake())] if self._hurried else []
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _stay_awake(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            await self.catch_up()
            self._awake = time.monotonic()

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

    async def _swap(self, index: int, gossip: Any) -> pb.News | None:
        news = self._news(self._digests.get(index))
        news.sender, news.password = self._config.index, self._password
        news.quoted = self._passwords.get(index, b"")
        try:
            request, metadata = news.SerializeToString(), self._access.metadata
            answer: pb.News = await gossip(request, timeout=_CALL_TIMEOUT, metadata=metadata)
            await self._hear(index, answer)
        except grpc.aio.AioRpcError as error:
            self._digests.pop(index, None)
            is_silent = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            (self._silent.add if is_silent else self._silent.discard)(index)
            self._note_failure(index, error)
            return None
        except ReplayError as error:
            self._complain(index, str(error))
            return None
        self._heard[index] = time.monotonic()
        self._silent.discard(index)
        if self._complaints.pop(index, None):
            log.info("shard %d at %s answers again", index, self._config.peers[index])
        return answer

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
