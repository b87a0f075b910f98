"""Where an episodic table's open episodes wait, so that each enters the ring whole."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from replay_client.data.steps import TRUNCATED, Steps
from replay_server.core.episodes import LINK_BYTES, Name, names_of
from replay_server.core.store import Store


@dataclass
class _Episode:
    pieces: list[Steps] = field(default_factory=list)  # one run each
    length: int = 0
    bytes: float = 0  # once stored, chunks included


class Unfinished:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.open: dict[Name, _Episode] = {}
        self.steps = 0
        self._waiting_bytes = 0.0
        self.dropped = 0  # steps of episodes whose start never came here, or is gone

    @property
    def bytes(self) -> int:
        """Apart from chunks, which the store counts already."""
        return self.steps * (self._store.ring.bytes_per_slot - LINK_BYTES)

    def too_large(self, steps: Steps, max_bytes: int) -> dict[Name, int]:
        """The episodes that these steps would grow past the shard's room, and their lengths."""
        assert steps.runs is not None
        refused = {}
        waiting = self._waiting_bytes
        runs = zip(
            names_of(steps.runs), steps.runs.tolist(), self._bytes_by_run(steps), strict=True
        )
        for name, (_, _, start, length, ending), added in runs:
            episode = self.open[name] if start and name in self.open else _Episode()
            if start != episode.length:
                continue
            # Open episodes evict nothing, so together they must fit by themselves.
            size = added + (episode.bytes if ending else waiting)
            if start + length > self._store.ring.slots or size > max_bytes:
                refused[name] = start + length
            waiting += -episode.bytes if ending or name in refused else added
        return refused

    def add(self, steps: Steps, refused: Collection[Name]) -> list[Steps]:
        """Returns the episodes that these steps finish, each as one run."""
        assert steps.runs is not None
        finished = []
        runs = zip(
            names_of(steps.runs), steps.runs.tolist(), self._bytes_by_run(steps), strict=True
        )
        for piece, (name, (_, _, start, length, ending), added) in zip(
            _each_run(steps), runs, strict=True
        ):
            if name in self.open and self.open[name].length != start:
                finished += self.cut([name])
            if start and name not in self.open:
                self.dropped += length
                self._store.release(piece)
                continue
            episode = self.open.setdefault(name, _Episode())
            episode.pieces.append(piece)
            episode.length += length
            episode.bytes += added
            self.steps += length
            self._waiting_bytes += added
            if name in refused:
                self._store.release(self._take(name, TRUNCATED))
            elif ending:
                finished.append(self._take(name, ending))
        return finished

    def cut(self, names: list[Name]) -> list[Steps]:
        return [self._take(name, TRUNCATED) for name in names if name in self.open]

    def pieces(self) -> list[Steps]:
        """What `add` would take to bring back all that waits here."""
        return [piece for episode in self.open.values() for piece in episode.pieces]

    def _take(self, name: Name, ending: int) -> Steps:
        episode = self.open.pop(name)
        self.steps -= episode.length
        self._waiting_bytes -= episode.bytes
        whole = Steps.concatenate(episode.pieces)
        assert whole.runs is not None
        if len(episode.pieces) > 1:
            # Each piece ends with the observation that the next begins with.
            repeats = np.cumsum(whole.runs["length"][:-1] + 1) - 1
            obs, rest = [rows[repeats] for rows in whole.obs], [rows[:0] for rows in whole.rest]
            self._store.release(Steps(0, obs, rest))
            whole.obs = [np.delete(rows, repeats, axis=0) for rows in whole.obs]
        run = whole.runs[:1].copy()
        run["length"], run["ending"] = episode.length, ending
        return Steps(episode.length, whole.obs, whole.rest, run)

    def _bytes_by_run(self, steps: Steps) -> list[float]:
        assert steps.runs is not None
        store, lengths = self._store, steps.runs["length"]
        sizes = lengths * float(store.ring.bytes_per_slot)
        for number in store.chunked:
            rows = lengths + (number < len(steps.obs))
            shares = store.pool.bytes_of((steps.obs + steps.rest)[number])
            sizes += np.add.reduceat(shares, np.cumsum(rows) - rows)
        result: list[float] = sizes.tolist()
        return result


def _each_run(steps: Steps) -> Iterator[Steps]:
    """As copies, so that a waiting piece does not keep its whole request alive."""
    assert steps.runs is not None
    first = 0
    for number, length in enumerate(steps.runs["length"].tolist()):
        obs = [rows[first + number : first + number + length + 1].copy() for rows in steps.obs]
        rest = [rows[first : first + length].copy() for rows in steps.rest]
        yield Steps(length, obs, rest, steps.runs[number : number + 1].copy())
        first += length
