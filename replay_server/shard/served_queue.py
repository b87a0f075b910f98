"""One queue as a shard serves it: each request is checked, logged, applied and answered."""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import (
    InputEndedError,
    InvalidInputError,
    LeaseLostError,
    ReplayError,
    ReplayTimeoutError,
)
from replay_common.groups import Groups
from replay_common.leases import Ack, Take
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.views.choice import choose
from replay_common.views.items import Items
from replay_server.core.queue.group import Group, joined
from replay_server.core.queue.queue import Queue
from replay_server.core.queue.takes import offer, why_waiting
from replay_server.core.store.memory import trim_heap
from replay_server.shard.budget import SMALL_BATCH_BYTES, Budget
from replay_server.shard.lapses import Lapses
from replay_server.shard.served import Served
from replay_server.shard.waiting import Waiters, some_wait
from replay_server.storage.change_log import ChangeLog, DiskError
from replay_server.storage.queue.changes import (
    Acknowledge,
    ClearQueue,
    DeleteGroups,
    DropBelow,
    EndInput,
    Enqueue,
    Grant,
    QueueChange,
    Release,
    SetStageSchema,
)

log = logging.getLogger("replay_server")

_REMEMBERED_LEASES = 10_000


@dataclass
class _Turn:
    take: Take
    answer: asyncio.Future[Groups]


class ServedQueue(Served[Queue]):
    """`clock` is the one by which leases lapse."""

    def __init__(
        self,
        queue: Queue,
        changes: ChangeLog,
        budget: Budget,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(queue, changes, budget)
        self.queue = queue
        self.lapses = Lapses(self.spec.lease, queue.leases, self._lapse, clock)
        self.actors, self.takers = Waiters(), Waiters()
        self._turns: list[dict[int, _Turn]] = [{} for _ in queue.stages]  # by lease, oldest first
        # Leases that their clients are done with. A request to take one can still come late.
        self._over: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._inserting = asyncio.Lock()  # only the first insert in it watches for room
        self._blocked: Groups | None = None  # the group that that insert has no room for
        self._changed = asyncio.Event()
        budget.watch_queue(queue)

    def declare(self, stage: int, schema: Schema) -> None:
        """Gives the stage this schema, unless it has one."""
        stages = self.queue.stages
        if stages[stage].schema:
            return
        self.queue.check_schema(stage, schema)
        self._apply(SetStageSchema(stage, schema))
        if all(each.schema for each in stages):
            try:
                fields = [field for each in stages for field in each.schema.fields]
                self.spec.field_types.check_paths(self.spec.name, fields)
            except InvalidInputError as error:  # too late to refuse: groups are on their way
                log.warning("%s. That holds at every stage", error)

    # Inserting.

    async def insert(
        self, stage: int, groups: Groups, sender: int, sequence: int, request: bytes = b""
    ) -> tuple[ReplayError, int] | None:
        """If that fails: why, and how many of the last rows were not stored.

        `request` is what brought them, for the log to keep.
        """
        queue, done = self.queue, 0
        try:
            groups.check_room(self.spec, queue.max_bytes)
            await self.changes.keep_up()
            with self.actors.waiting() if self._inserting.locked() else contextlib.nullcontext():
                await self._inserting.acquire()
            try:
                done = queue.senders.count_applied(sender, sequence, len(groups))
                if done < len(groups):  # this raises if the rest were refused then
                    queue.senders.has_applied(sender, sequence and sequence + done)
                while done < len(groups):
                    rest = groups.select(slice(done, None))
                    done += await self._insert_some(
                        stage, rest, sender, sequence and sequence + done, b"" if done else request
                    )
            finally:
                self._inserting.release()
            await self._confirm("the groups are in the queue")
        except ReplayError as error:
            return error, groups.rows - int(groups.edges[done])
        return None

    async def _insert_some(
        self, stage: int, groups: Groups, sender: int, sequence: int, request: bytes
    ) -> int:
        queue = self.queue
        queue.check_schema(stage, groups.schema)
        while not queue.ended and not (count := queue.room_for(groups)):
            self._blocked = groups.select(slice(1))
            self._serve()  # a take may now be one that can never be filled
            try:
                with self.actors.waiting():
                    self._changed.clear()
                    if not queue.room_for(self._blocked):
                        await self._changed.wait()
            finally:
                self._blocked = None
        if queue.ended:
            raise InputEndedError(f"queue {self.spec.name!r} takes no inserts after end_input")
        self.declare(stage, groups.schema)
        some = groups.select(slice(count))
        request = request if some is groups else b""
        self._apply(Enqueue(stage, queue.next_key, sender, sequence, time.time(), some, request))
        self._budget.queue_grew(queue)
        self._serve()
        return count

    async def end_input(self) -> None:
        if not self.queue.ended:
            self._apply(EndInput())
            self._serve()
        await self._confirm("the input has ended")

    # Taking.

    async def take(self, lease: int, take: Take, timeout: float | None) -> Groups:
        if lease in self._over:
            raise LeaseLostError("this lease is over: give each take a new one")
        if held := self.queue.leases.get(lease):  # the answer was lost
            self.renew([lease])
            groups = self._columns(held.groups, held.stage, take)
        else:
            groups = await self._wait_for_turn(lease, take, timeout)
        with contextlib.suppress(DiskError):  # if the lease is lost, its groups are not
            await self.changes.confirm()
        return groups

    async def _wait_for_turn(self, lease: int, take: Take, timeout: float | None) -> Groups:
        self._chosen(take.stage, take)  # a wrong path should not wait to be told so
        turns = self._turns[take.stage]
        turn = _Turn(take, asyncio.get_running_loop().create_future())
        if earlier := turns.get(lease):  # on a stream that has broken. This one gets its place.
            earlier.answer.set_exception(LeaseLostError("this take was sent again"))
        turns[lease] = turn
        try:
            self._serve()
            if not turn.answer.done():
                with self.takers.waiting():
                    await asyncio.wait([turn.answer], timeout=timeout)
            if not turn.answer.done():
                first = next(iter(turns.values()))
                behind = "" if first is turn else "it was behind another take, and "
                raise ReplayTimeoutError(behind + why_waiting(self.queue, first.take))
            return turn.answer.result()
        finally:
            if turns.get(lease) is turn:
                del turns[lease]
                self._serve()

    def _serve(self) -> None:
        """Call this after any change. What one stage's takes drop can let another stage's go on."""
        seen = None
        while seen != self.queue.changes:
            seen = self.queue.changes
            for turns in self._turns:
                while turns and self._answer(*next(iter(turns.items()))):
                    del turns[next(iter(turns))]

    def _answer(self, lease: int, turn: _Turn) -> bool:
        """False if the take has to wait."""
        queue, take = self.queue, turn.take
        ready = queue.stages[take.stage].ready
        if ready.has_below(take.min_version):
            self._apply_anyway(DropBelow(take.stage, take.min_version))
        try:
            if lease in queue.leases:
                raise InvalidInputError("this lease is open already: give each take a new one")
            if not (count := offer(queue, take, self._is_full())):
                return False
            groups = self._columns(ready.first(count), take.stage, take)
        except ReplayError as error:
            turn.answer.set_exception(error)
            return True
        assert groups.keys is not None
        self._apply_anyway(Grant(lease, take.stage, time.time(), groups.keys))
        self.lapses.heard([lease])
        turn.answer.set_result(groups)
        return True

    def _is_full(self) -> bool:
        return self._blocked is not None and not self.queue.room_for(self._blocked)

    def _chosen(self, stage: int, take: Take) -> list[int] | None:
        """The numbers of the fields to send, or None for all."""
        schema = self.queue.stages[stage].schema
        labels = choose(Items(), schema, take.fields).labels if schema and take.fields else None
        return None if labels is None else sorted(n for _, n in labels if n is not None)

    def _columns(self, groups: list[Group], stage: int, take: Take) -> Groups:
        schema = self.queue.stages[stage].schema
        columns = joined(groups, schema, self._chosen(stage, take))
        if self.queue.bytes + columns.rows * schema.row_bytes > SMALL_BATCH_BYTES:
            size = int(columns.bytes.sum())
            unpacked = columns.rows * sum(schema.fields[n].row_bytes for n in columns.columns)
            limits.within("bytes in one take", max(size, unpacked), limits.MAX_BATCH_BYTES)
            self._budget.check_batch(size)
        return columns

    # Ending a lease.

    async def ack(self, ack: Ack, sender: int) -> None:
        queue = self.queue
        if not ack.lease or queue.last_acks.get(sender) != ack.lease:  # or the answer was lost
            if schema := queue.check_ack(ack):
                self._check_memory(ack)
                self.declare(queue.leases[ack.lease].stage + 1, schema)
            self._apply(Acknowledge(sender, time.time(), ack))
            self._close(ack.lease)
            self._budget.queue_grew(queue)
            self._serve()
        await self._confirm("the ack has counted")

    def _check_memory(self, ack: Ack) -> None:
        """An ack never waits for room, but it must not have the shard killed."""
        if ack.data is not None and ack.data.bytes.sum() > self._budget.spare:
            raise ReplayError(
                f"the shard has no memory left for this ack: queue {self.spec.name!r} holds "
                f"{self.queue.bytes:,} bytes. The lease is still open. Let the later stages catch "
                f"up, and set max_started, which bounds what acks can add"
            )

    def renew(self, leases: Iterable[int]) -> None:
        self.lapses.heard(filter(self.queue.leases.__contains__, leases))

    def release(self, leases: Iterable[int]) -> None:
        for lease in leases:
            for turns in self._turns:
                if turn := turns.pop(lease, None):
                    turn.answer.set_exception(LeaseLostError("this take was withdrawn"))
            if lease in self.queue.leases:
                self._apply_anyway(Release(lease))
            self._close(lease)
        self._serve()

    def _lapse(self, leases: list[int]) -> None:
        count = sum(len(self.queue.leases[lease].groups) for lease in leases)
        log.warning(
            "queue %r: %s groups go back in line, since their clients were not heard for %g s",
            self.spec.name,
            f"{count:,}",
            self.spec.lease,
        )
        for lease in leases:
            self._apply_anyway(Release(lease))
            self.lapses.forget(lease)
        self._serve()

    def _close(self, lease: int) -> None:
        self.lapses.forget(lease)
        self._over[lease] = None
        if len(self._over) > _REMEMBERED_LEASES:
            self._over.popitem(last=False)

    # What an admin does.

    def alter(self, spec: TableSpec, max_bytes: int) -> None:
        if spec.lease != self.spec.lease:
            self.lapses.restart(spec.lease)
        self.queue.spec, self.queue.max_bytes = spec, max_bytes
        self._changed.set()
        self._serve()

    def clear(self, epoch: int) -> None:
        self._remove(ClearQueue(epoch))
        trim_heap()

    def delete(self, keys: Array) -> int:
        before = self.queue.size
        self._remove(DeleteGroups(keys))
        return before - self.queue.size

    def close(self) -> None:
        self.lapses.close()
        for turns in self._turns:
            turns.clear()

    def _remove(self, change: QueueChange) -> None:
        leases = set(self.queue.leases)
        self._apply_anyway(change)
        for lease in leases - self.queue.leases.keys():
            self._close(lease)
        self._serve()

    # The journal.

    def _apply(self, change: QueueChange) -> None:
        """Raises DiskError, and changes nothing, if the disk is full."""
        self.changes.append(change)
        change.apply(self.queue)
        self._changed.set()

    def _apply_anyway(self, change: QueueChange) -> None:
        self.changes.append_soon(change)
        change.apply(self.queue)
        self._changed.set()

    async def _confirm(self, done: str) -> None:
        try:
            await self.changes.confirm()
        except DiskError as cause:
            raise DiskError(f"{done}, but that may not survive a power cut: {cause}") from None

    # Who waits.

    def waiting_at(self, stage: int) -> tuple[int, str]:
        """How many takes, and why the first does."""
        turns = self._turns[stage]
        return len(turns), why_waiting(self.queue, next(iter(turns.values())).take) if turns else ""

    def reasons(self) -> list[str]:
        queue, stages = self.queue, map(self.waiting_at, range(len(self._turns)))
        lines = [f"{some_wait(count, 'worker')}: {why}" for count, why in stages if count]
        if self._is_full():
            lines.append(
                f"{some_wait(max(self.actors.count, 1), 'actor')}: queue {self.spec.name!r} is "
                f"full, with {queue.size:,} rows of a capacity of {self.spec.capacity:,}, and "
                f"{queue.bytes:,} of {queue.max_bytes:,} bytes"
            )
        return lines
