"""Steps are stored as they come, and evicted one by one."""

from collections.abc import Collection, Iterable

from replay_common.steps import Name, Steps
from replay_server.core.intake.intake import Intake


class Direct(Intake):
    @property
    def open_episodes(self) -> Collection[Name]:
        return self._store.open.keys()

    def add(self, steps: Steps, refused: Collection[Name]) -> Iterable[Steps]:
        return [steps]

    def truncate(self, names: list[Name]) -> Iterable[Steps]:
        self._store.truncate(names)
        return ()
