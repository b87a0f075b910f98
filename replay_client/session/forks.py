"""Pauses the connections while the process forks, and keeps the child from using them."""

import os
from collections.abc import Callable

from replay_client.session.interrupts import Task, start_thread
from replay_client.session.session import open_sessions
from replay_client.transport.connection import LONGEST_PAUSE
from replay_client.transport.local_call import close_in_child
from replay_client.transport.mapping import make_all_private

_resumers: list[Callable[[], None]] = []


def watch_forks() -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_alert)


def _pause() -> None:
    if shards := [shard for s in open_sessions() if s.pid == os.getpid() for shard in s.shards]:
        task = Task(lambda: _resumers.extend(shard.connection.pause() for shard in shards))
        if start_thread(task.run):  # away from Ctrl-C
            task.wait(LONGEST_PAUSE)
    make_all_private()


def _resume() -> None:
    while _resumers:
        _resumers.pop()()


def _alert() -> None:
    close_in_child()
    for session in open_sessions():
        session.alert()
