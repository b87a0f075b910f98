"""A sharded experience-replay server for distributed reinforcement learning."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Server", "Table"]

if TYPE_CHECKING:
    from replay_server.config import Table
    from replay_server.server import Server
else:
    # Imported on first use, so that shards and the commands that are only clients start sooner.
    def __getattr__(name: str) -> type:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("replay_server.server"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
