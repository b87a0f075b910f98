"""Clients of replay-server: actors write experience, and learners draw batches of it."""

from replay_client.actor import Actor
from replay_client.admin import Admin
from replay_client.batch import Anneal, Batch
from replay_client.info import ShardInfo, StageInfo, TableInfo
from replay_client.learner import Learner
from replay_client.moved import keep_old_names
from replay_client.queues.lease import Lease
from replay_client.session.forks import watch_forks
from replay_client.writing.writer import Writer
from replay_common.errors import (
    InvalidInputError,
    LeaseLostError,
    QueueEndedError,
    ReplayError,
    ReplayTimeoutError,
    UnauthorizedError,
    UnavailableError,
)
from replay_common.ragged import Ragged
from replay_common.tls import TLS
from replay_common.views.episodes import Episodes
from replay_common.views.hindsight import Hindsight
from replay_common.views.offsets import Offsets
from replay_common.views.sequences import Sequences
from replay_common.views.streams import Streams
from replay_common.views.transitions import Transitions

__all__ = [
    "TLS",
    "Actor",
    "Admin",
    "Anneal",
    "Batch",
    "Episodes",
    "Hindsight",
    "InvalidInputError",
    "Learner",
    "Lease",
    "LeaseLostError",
    "Offsets",
    "QueueEndedError",
    "Ragged",
    "ReplayError",
    "ReplayTimeoutError",
    "Sequences",
    "ShardInfo",
    "StageInfo",
    "Streams",
    "TableInfo",
    "Transitions",
    "UnauthorizedError",
    "UnavailableError",
    "Writer",
]

keep_old_names()
watch_forks()
