"""Clients of replay-server: actors write experience, and learners draw batches of it."""

from replay_client.actor import Actor
from replay_client.batch import Anneal, Batch
from replay_client.cluster.tls import TLS
from replay_client.errors import (
    InvalidInputError,
    ReplayError,
    ReplayTimeoutError,
    UnauthorizedError,
    UnavailableError,
)
from replay_client.info import ShardInfo, TableInfo
from replay_client.learner import Learner
from replay_client.views import Episodes, Sequences, Transitions
from replay_client.writing.writer import Writer

__all__ = [
    "TLS",
    "Actor",
    "Anneal",
    "Batch",
    "Episodes",
    "InvalidInputError",
    "Learner",
    "ReplayError",
    "ReplayTimeoutError",
    "Sequences",
    "ShardInfo",
    "TableInfo",
    "Transitions",
    "UnauthorizedError",
    "UnavailableError",
    "Writer",
]
