"""A sharded experience-replay server for distributed reinforcement learning."""

from replay_server.config import Table
from replay_server.server import Server

__all__ = ["Server", "Table"]
