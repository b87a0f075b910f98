"""Deals steps over the shards, and sends each shard's part as one request."""

import functools
import secrets
import time
from collections.abc import Callable

import numpy as np

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.interrupts import off_main_thread
from replay_client.session.shard import Shard
from replay_client.session.stream import Request, Stream
from replay_client.writing.request_size import split_requests
from replay_common.arrays import Array
from replay_common.errors import ReplayError
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.steps import LatePriorities, Steps
from replay_common.wire import inserts
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.framing import Frame, joined_frames
from replay_common.wire.schemas import write_schema

_MOVE_AFTER = 2.0  # seconds that an open episode stays with a shard that is down
_MOST_TRUNCATIONS = 16_384  # in a request: each counts up to tenfold against a shard's list limit
_EXPLAIN_TIMEOUT = 1.0  # seconds that a shard gets to say why steps are waiting
_MIN_UNCONFIRMED = 256  # steps that an actor may always have unconfirmed, whatever the ratio


class Dealer:
    """One sender: a stream to each shard, for one table. Only the worker's jobs may `send`."""

    def __init__(
        self,
        cluster: Cluster,
        table: str,
        schema: Schema,
        turn: int,
        report: Callable[[pb.Refusal], None],
    ) -> None:
        self._cluster, self._table, self._schema, self._turn = cluster, table, schema, turn
        self._homes: dict[int, int] = {}  # the shard of each open episode
        # For each shard, the stamps of its steps whose priority is still to come.
        self._awaited = [np.zeros(0, np.int64)] * len(cluster.shards)
        sender = secrets.randbits(63) + 1
        opening = pb.InsertRequest(
            open=pb.InsertRequest.Open(table=table, schema=write_schema(schema), writer=sender)
        )
        self.streams = [Stream(cluster, each, "Insert", opening, report) for each in cluster.shards]

    @property
    def _spec(self) -> TableSpec:
        return self._cluster.tables[self._table]

    @property
    def open_episodes(self) -> list[int]:
        return list(self._homes)

    def send(self, steps: Steps | None, late: LatePriorities | None, truncated: list[int]) -> None:
        """Sends steps, which must have stamps, and then truncates the episodes with these names."""
        *earlier, last = [None] if steps is None else split_requests(steps, self._schema)
        for piece in earlier:
            self._send_piece(piece, late, [])
        self._send_piece(last, late, truncated)

    def _send_piece(
        self, steps: Steps | None, late: LatePriorities | None, truncated: list[int]
    ) -> None:
        to_truncate: dict[int, list[int]] = {}  # the names of episodes, by shard
        parts = {}
        if steps is not None and steps.runs is None:
            parts = self._deal_items(steps)
        elif steps is not None:
            parts = self._deal_runs(steps, to_truncate)
        for name in truncated:
            if name in self._homes:
                to_truncate.setdefault(self._homes.pop(name), []).append(name)
        for index, stream in enumerate(self.streams):
            names, part = to_truncate.get(index, []), parts.get(index)
            request = pb.InsertRequest(cut=names[:_MOST_TRUNCATIONS])
            has_late = late is not None and self._add_late(request, index, part, late)
            if part is not None:
                self._send_steps(stream, request, part, keep_stamps=has_late)
            elif has_late or names:
                _send(stream, request)
            for start in range(_MOST_TRUNCATIONS, len(names), _MOST_TRUNCATIONS):
                _send(stream, pb.InsertRequest(cut=names[start : start + _MOST_TRUNCATIONS]))

    def _send_steps(
        self, stream: Stream, request: pb.InsertRequest, steps: Steps, keep_stamps: bool
    ) -> None:
        assert steps.stamps is not None
        request.tally = int(steps.stamps.max())
        if not keep_stamps and (steps.stamps[1:] > steps.stamps[:-1]).all():
            steps.stamps = None  # the steps are in order already
        packed = inserts.pack_steps(steps, self._schema, self._spec)
        framed = inserts.write_steps(request.STEPS_FIELD_NUMBER, packed, self._schema)
        _send(stream, request, framed, count=steps.count)

    def _add_late(
        self, request: pb.InsertRequest, index: int, steps: Steps | None, late: LatePriorities
    ) -> bool:
        """Adds this shard's part of `late`, if that tells it anything. Returns whether it did."""
        held = self._awaited[index]
        here = np.isin(late.stamps, held)
        if steps is not None and steps.stamps is not None:
            held = np.concatenate([held, steps.stamps])
        awaited = held[np.isin(held, late.awaited)]
        changed = bool(here.any()) or not np.array_equal(awaited, self._awaited[index])
        if changed:
            self._awaited[index] = awaited
            ours = LatePriorities(late.stamps[here], late.priorities[here], awaited)
            inserts.write_late(request.late, ours)
        return changed

    def _targets(self) -> list[Shard]:
        return self._cluster.live or self._cluster.shards

    def _deal_items(self, steps: Steps) -> dict[int, Steps]:
        targets = self._targets()
        parts = {
            targets[(self._turn + offset) % len(targets)].index: steps.select_items(
                slice(offset, None, len(targets))
            )
            for offset in range(min(len(targets), steps.count))
        }
        self._turn += steps.count
        return parts

    def _deal_runs(self, steps: Steps, to_truncate: dict[int, list[int]]) -> dict[int, Steps]:
        """An episode stays on its shard. New ones take turns by their stamps, not by timing."""
        runs, stamps = steps.runs, steps.stamps
        assert runs is not None and stamps is not None
        names, ends = runs["episode"].tolist(), np.cumsum(runs["length"])
        homes: Array = np.array([self._homes.pop(name, -1) for name in names])
        for stream in self.streams:
            if self._moves_episodes(stream) and (moving := homes == stream.shard.index).any():
                to_truncate[stream.shard.index] = runs["episode"][moving].tolist()
                homes[moving] = -1
        new = np.flatnonzero(homes < 0)
        new = new[np.argsort(stamps[(ends - runs["length"])[new]])]
        targets = np.array([shard.index for shard in self._targets()])
        homes[new] = targets[(self._turn + np.arange(len(new))) % len(targets)]
        self._turn += len(new)
        still_open = runs["ending"] == 0
        open_names = runs["episode"][still_open].tolist()
        self._homes.update(zip(open_names, homes[still_open].tolist(), strict=True))

        by_end = np.argsort(stamps[ends - 1])  # the order in which an episodic table takes them
        in_order = not self._spec.traits.whole_episodes or (by_end[1:] > by_end[:-1]).all()
        if in_order and (homes == homes[0]).all():
            return {int(homes[0]): steps}
        return {
            home: steps.select_runs(by_end[homes[by_end] == home]) for home in set(homes.tolist())
        }

    def _moves_episodes(self, stream: Stream) -> bool:
        """Whether to move this shard's open episodes. An episodic table would have to drop them."""
        since = stream.shard.down_since
        if since is None or self._spec.traits.whole_episodes or not self._cluster.live:
            return False
        return not stream.has_room() or time.monotonic() - since > _MOVE_AFTER

    def stream_without_room(self, by_ratio: bool) -> Stream | None:
        """A stream that new steps might go to, and that has no room for them."""
        needed = {shard.index for shard in self._targets()}
        streams = [self.streams[index] for index in needed]
        if by_ratio and self._spec.ratio:
            # By bytes alone, an actor could play on with an old policy for a whole run.
            most = max(self._spec.tolerance / self._spec.samples_per_insert, _MIN_UNCONFIRMED)
            if sum(stream.unconfirmed for stream in streams) > most:
                return max(streams, key=lambda stream: stream.unconfirmed)
        if self._spec.traits.whole_episodes and len(needed) < len(self.streams):
            streams += [self.streams[index] for index in set(self._homes.values()) - needed]
        return next((each for each in streams if each.fault or not each.has_room()), None)

    def wait_for_room(self, deadline: Deadline, by_ratio: bool) -> None:
        while stream := self.stream_without_room(by_ratio):
            self._wait(stream, lambda: self.stream_without_room(by_ratio) is not stream, deadline)

    def wait_for_confirmation(self, deadline: Deadline) -> None:
        for stream, confirmed in [(stream, stream.confirmation()) for stream in self.streams]:
            self._wait(stream, functools.partial(_flushed, stream, confirmed), deadline)

    def _wait(self, stream: Stream, done: Callable[[], bool], deadline: Deadline) -> None:
        why = functools.partial(off_main_thread, lambda: self._explain(stream.shard), deadline)
        stream.wait(done, deadline, why, "steps", self.streams)

    def _explain(self, shard: Shard) -> str:
        spec = self._spec
        unconfirmed = sum(stream.unconfirmed for stream in self.streams)
        reason = f"{unconfirmed:,} steps for table {spec.name!r} are unconfirmed"
        try:
            call = shard.connection.call("Info", pb.InfoRequest(table=spec.name), _EXPLAIN_TIMEOUT)
            lead = call.result(_EXPLAIN_TIMEOUT).lead
        except (ReplayError, TimeoutError):
            return f"{reason}: {shard} does not answer"
        if why := spec.ratio.why_inserts_wait(lead):
            return f"{reason}: {why}"
        return f"{reason}: {shard} is still working on them"


def _send(stream: Stream, request: pb.InsertRequest, *frames: Frame, count: int = 0) -> None:
    request.sequence = stream.sent + 1
    payload = joined_frames(request, frames)
    stream.send(Request(payload, payload, count))


def _flushed(stream: Stream, confirmed: Callable[[], bool]) -> bool:
    """A flush does not wait for a shard that is down and has only truncations to confirm."""
    return confirmed() or not (stream.shard.up or stream.unconfirmed)
