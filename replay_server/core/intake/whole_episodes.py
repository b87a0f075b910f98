"""Open episodes wait here, so that each enters the store whole. They are evicted whole too."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from replay_common.limits import MIB
from replay_common.steps import TRUNCATED, Name, Steps, names_of
from replay_server.core.intake import held_runs
from replay_server.core.intake.intake import Intake
from replay_server.core.records import Buffers, Code, Encoded, Loaders, Relocate
from replay_server.core.store.episodes import EpisodeStore

_RUN_BYTES = 1100  # its Python objects, which dwarf a run of one small step
# Each held run repeats an observation, so the next is joined to one with fewer bytes or steps.
_SHORT_RUN_BYTES, _SHORT_RUN_STEPS = 16_384, 8
_BATCH_BYTES = MIB  # episodes move to the store a little at a time, so none is held twice


@dataclass
class _OpenEpisode:
    runs: list[Steps] = field(default_factory=list)
    length: int = 0
    bytes: float = 0  # once stored, chunks included


def _ends_in_short_run(episode: _OpenEpisode) -> bool:
    if not episode.runs:
        return False
    last = episode.runs[-1]
    return last.count < _SHORT_RUN_STEPS or held_runs.size(last) < _SHORT_RUN_BYTES


class WholeEpisodes(Intake):
    keeps_order = False
    _store: EpisodeStore  # `TableSpec.check_schema` refuses plain items

    def __init__(self, store: EpisodeStore) -> None:
        super().__init__(store)
        self.open: dict[Name, _OpenEpisode] = {}
        self._steps = self._held = 0
        self._open_bytes = 0.0
        obs_columns = store.columns[: store.schema.obs_fields]
        self._run_bytes = _RUN_BYTES + sum(column.cells[0].nbytes for column in obs_columns)

    @property
    def open_episodes(self) -> Collection[Name]:
        return self.open.keys()

    @property
    def bytes(self) -> int:
        cells = self._steps * (self._store.ring.bytes_per_slot - self._store.slot_bytes)
        return cells + self._held * self._run_bytes

    @property
    def claimed_bytes(self) -> int:
        return int(self._open_bytes) + self._held * self._run_bytes

    @property
    def spared_steps(self) -> int:
        """The newest episode, unless open episodes need its room."""
        ring = self._store.ring
        if self.open or not len(ring):
            return 0
        return 1 + int(self._store.step[(ring.head - 1) % ring.slots + 1])

    def eviction_end(self, position: int) -> int:
        store = self._store
        slot = position % store.ring.slots + 1
        if position >= store.ring.head or store.step[slot] == 0:
            return position
        return position + int(store.entries["length"][store.episode[slot]] - store.step[slot])

    def too_large(self, steps: Steps, max_bytes: int) -> dict[Name, int]:
        refused, claimed = {}, float(self.claimed_bytes)
        for name, start, length, ending, added in self._describe_runs(steps):
            episode = self.open[name] if start and name in self.open else _OpenEpisode()
            if start != episode.length:
                continue
            added += 0 if ending or _ends_in_short_run(episode) else self._run_bytes
            # Open episodes can't be evicted, so together they must fit.
            size = added + (episode.bytes if ending else claimed)
            if start + length > self._store.ring.slots or size > max_bytes:
                refused[name] = start + length
            claimed += -episode.bytes if ending or name in refused else added
        return refused

    def add(self, steps: Steps, refused: Collection[Name]) -> Iterable[Steps]:
        finished = []
        for held, facts in zip(held_runs.split(steps), self._describe_runs(steps), strict=True):
            name, start, length, ending, added = facts
            if name in self.open and self.open[name].length != start:
                finished.append(self._end(name, TRUNCATED))
            if start and name not in self.open:  # the episode's start never came here, or is gone
                self.dropped += length
                held_runs.release([held], self._store)
                continue
            self._extend(self.open.setdefault(name, _OpenEpisode()), held, added)
            if name in refused:
                held_runs.release(list(self._take([self._end(name, TRUNCATED)])), self._store)
            elif ending:
                finished.append(self._end(name, ending))
        return self._batches(self._take(finished))

    def truncate(self, names: list[Name]) -> Iterable[Steps]:
        ended = [self._end(name, TRUNCATED) for name in names if name in self.open]
        return self._batches(self._take(ended))

    def waiting(self) -> Iterator[Steps]:
        return self._batches(run for episode in self.open.values() for run in episode.runs)

    def close(self) -> None:
        for steps in self.waiting():
            self._store.release(steps)

    def save(self) -> Iterable[Encoded]:
        return ((Code.OPEN_EPISODES, self._store.encode(0, steps)) for steps in self.waiting())

    def loaders(self) -> Loaders:
        return {Code.OPEN_EPISODES: self._load}

    def _load(self, buffers: Buffers, relocate: Relocate) -> None:
        if list(self.add(self._store.take_in(self._store.decode(buffers)[1]), ())):
            raise ValueError("an open episode has an ending")

    def _describe_runs(self, steps: Steps) -> list[tuple[Name, int, int, int, float]]:
        """Each run's name, start, length and ending, and the bytes that it adds once stored."""
        runs, store = steps.runs, self._store
        assert runs is not None
        sizes = runs["length"] * float(store.ring.bytes_per_slot)
        for number, cells in enumerate(steps.columns):
            repeated = (runs["start"] > 0) & (number < len(steps.obs))
            sizes += store.columns[number].bytes_by_run(cells, steps.first_rows(number), repeated)
        facts = [runs["start"], runs["length"], runs["ending"], sizes]
        return list(zip(names_of(runs), *(each.tolist() for each in facts), strict=True))

    def _extend(self, episode: _OpenEpisode, run: Steps, added: float) -> None:
        episode.length += run.count
        episode.bytes += added
        self._steps += run.count
        self._open_bytes += added
        if _ends_in_short_run(episode):
            episode.runs[-1] = held_runs.join([episode.runs[-1], run], self._store)
        else:
            episode.runs.append(run)
            self._held += 1

    def _end(self, name: Name, ending: int) -> _OpenEpisode:
        episode = self.open.pop(name)
        self._open_bytes = self._open_bytes - episode.bytes if self.open else 0
        assert episode.runs[-1].runs is not None
        episode.runs[-1].runs["ending"] = ending
        return episode

    def _take(self, episodes: list[_OpenEpisode]) -> Iterator[Steps]:
        """Their runs, joined until they fill a batch: no batch may have two of one episode."""
        for episode in episodes:
            left = episode.runs
            left.reverse()
            while left:
                taken, size = [], 0
                while left and size < _BATCH_BYTES:
                    taken.append(left.pop())
                    size += held_runs.size(taken[-1]) - taken[-1].obs[0][-1].nbytes
                self._held -= len(taken)
                self._steps -= sum(run.count for run in taken)
                yield held_runs.join(taken, self._store)

    def _batches(self, held: Iterable[Steps]) -> Iterator[Steps]:
        batch, size = [], 0
        for run in held:
            batch.append(run)
            if (size := size + held_runs.size(run)) >= _BATCH_BYTES:
                yield held_runs.as_steps(batch, self._store)
                batch, size = [], 0
        if batch:
            yield held_runs.as_steps(batch, self._store)
