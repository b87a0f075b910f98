"""This process's clients, and what a fork means for them."""

import contextlib
import os
import queue
import threading
import weakref
from typing import Protocol

from replay_client.session.interrupts import Task, start_thread
from replay_client.session.shard import Shard
from replay_common.errors import ReplayError
from replay_common.wire import replay_pb2 as pb

_LONGEST_PAUSE = 2.0  # seconds that a fork waits for a channel's thread, and the reverse


class Member(Protocol):
    """A client's session."""

    addresses: list[str]
    closed: bool

    @property
    def shards(self) -> list[Shard]: ...
    def alert(self) -> None: ...


_members: set[weakref.ref[Member]] = set()  # unlike a WeakSet, it can be copied in one step
_paused: list[queue.SimpleQueue[None]] = []  # what each paused thread waits on
# The process that first used gRPC. Its threads outlive every channel, and their locks are copied
# by a fork, so even closing all clients does not make a child safe.
_grpc_pid: int | None = None


def enrol(member: Member) -> None:
    _members.add(weakref.ref(member, _members.discard))


def open_members() -> list[Member]:
    return [member for ref in _members.copy() if (member := ref()) and not member.closed]


def claim_grpc() -> None:
    global _grpc_pid
    _grpc_pid = _grpc_pid or os.getpid()
    if _grpc_pid != os.getpid():
        raise ReplayError(
            "this process was forked after a client had connected, and gRPC can hang after "
            "that. Start it with multiprocessing.get_context('spawn') (for a DataLoader, "
            "multiprocessing_context='spawn'), or fork before any client's first call"
        )


def _pause_channels() -> None:
    """gRPC polls each channel on a thread. If one is polling at a fork, gRPC skips its fork
    handlers, or they abort the child. So each waits out the fork in a callback.
    """
    if _grpc_pid == os.getpid() and (shards := [s for m in open_members() for s in m.shards]):
        task = Task(lambda: _pause(shards))
        if start_thread(task.run):  # away from Ctrl-C
            task.wait(_LONGEST_PAUSE)


def _pause(shards: list[Shard]) -> None:
    caller = threading.get_ident()
    arrived: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wait_for_fork(_: object) -> None:
        _paused.append(resume := queue.SimpleQueue[None]())
        arrived.put(None)
        if threading.get_ident() != caller:  # or the call had failed already
            with contextlib.suppress(queue.Empty):
                resume.get(timeout=_LONGEST_PAUSE)

    for shard in shards:
        with contextlib.suppress(ReplayError):  # the client was closed meanwhile
            call = shard.call("AwaitWeights", pb.AwaitWeightsRequest(newer_than=2**63 - 1))
            call.add_done_callback(wait_for_fork)
            call.cancel()
            arrived.get(timeout=_LONGEST_PAUSE)


def _resume_channels() -> None:
    while _paused:
        _paused.pop().put(None)


def _alert_members() -> None:
    for member in open_members():
        member.alert()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(
        before=_pause_channels, after_in_parent=_resume_channels, after_in_child=_alert_members
    )
