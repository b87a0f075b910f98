"""What a table asks of its intake. The defaults suit one that holds nothing back."""

import abc
from collections.abc import Collection, Iterable

from replay_common.steps import Name, Steps
from replay_server.core.records import Encoded, Loaders
from replay_server.core.store.store import Store


class Intake(abc.ABC):
    keeps_order = True  # steps enter the store request by request, as the journal has them
    dropped = 0  # steps that it could not keep

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    @abc.abstractmethod
    def open_episodes(self) -> Collection[Name]: ...

    @abc.abstractmethod
    def add(self, steps: Steps, refused: Collection[Name]) -> Iterable[Steps]:
        """Returns the steps to store now, all of which must be. `refused` is from `too_large`."""

    @abc.abstractmethod
    def truncate(self, names: list[Name]) -> Iterable[Steps]:
        """Ends those of these episodes that are open. Returns the steps to store now."""

    @property
    def bytes(self) -> int:
        """Of the steps that it holds back, apart from chunks, which the store counts."""
        return 0

    @property
    def claimed_bytes(self) -> int:
        """What those steps take with their chunks. No eviction can free it."""
        return 0

    @property
    def spared_steps(self) -> int:
        """How many of the newest steps stay even if they don't fit in max_bytes."""
        return 1

    def too_large(self, steps: Steps, max_bytes: int) -> dict[Name, int]:
        """The episodes that these steps would grow past the shard's room, and their lengths."""
        return {}

    def eviction_end(self, position: int) -> int:
        """Where an eviction that has to reach this position stops."""
        return position

    def waiting(self) -> Iterable[Steps]:
        """The steps that it holds back."""
        return ()

    def close(self) -> None:
        """Lets go of the steps that it holds back, since the table is cleared."""
        return None

    def save(self) -> Iterable[Encoded]:
        return ()

    def loaders(self) -> Loaders:
        return {}
