"""Where an episodic table's open episodes wait, so that each enters the ring whole."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from replay_client.data.steps import TRUNCATED, Steps
from replay_server.core.episodes import LINK_BYTES, Name, names_of
from replay_server.core.store import Store

_PIECE_BYTES = 1100  # its Python objects, which dwarf a piece of one small step
_JOINED_PIECES = 32


@dataclass
class _Episode:
    pieces: list[Steps] = field(default_factory=list)  # one run each
    loose: int = 0  # the last pieces, which are still as they came
    length: int = 0
    bytes: float = 0  # once stored, chunks included


class Unfinished:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.open: dict[Name, _Episode] = {}
        self.steps = self._pieces = 0
        self._waiting_bytes = 0.0
        self.dropped = 0  # steps of episodes whose start never came here, or is gone

    @property
    def bytes(self) -> int:
        """Apart from chunks, which the store counts already."""
        rows = self.steps * (self._store.ring.bytes_per_slot - LINK_BYTES)
        return rows + self._pieces * _PIECE_BYTES

    @property
    def largest_bytes(self) -> int:
        sizes = (each.bytes + len(each.pieces) * _PIECE_BYTES for each in self.open.values())
        return int(max(sizes, default=0))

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
            self._extend(episode, piece)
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

    def _extend(self, episode: _Episode, piece: Steps) -> None:
        episode.pieces.append(piece)
        episode.loose += 1
        self._pieces += 1
        if episode.loose == _JOINED_PIECES:
            episode.pieces[-episode.loose :] = [self._joined(episode.pieces[-episode.loose :], 0)]
            self._pieces -= episode.loose - 1
            episode.loose = 0

    def _take(self, name: Name, ending: int) -> Steps:
        episode = self.open.pop(name)
        self.steps -= episode.length
        self._pieces -= len(episode.pieces)
        self._waiting_bytes -= episode.bytes
        return self._joined(episode.pieces, ending)

    def _joined(self, pieces: list[Steps], ending: int) -> Steps:
        whole = Steps.concatenate(pieces)
        assert whole.runs is not None
        if len(pieces) > 1:
            # Each piece ends with the observation that the next begins with.
            repeats = np.cumsum(whole.runs["length"][:-1] + 1) - 1
            obs, rest = [rows[repeats] for rows in whole.obs], [rows[:0] for rows in whole.rest]
            self._store.release(Steps(0, obs, rest))
            whole.obs = [np.delete(rows, repeats, axis=0) for rows in whole.obs]
        run = whole.runs[:1].copy()
        run["length"], run["ending"] = whole.count, ending
        return Steps(whole.count, whole.obs, whole.rest, run)

    def _bytes_by_run(self, steps: Steps) -> list[float]:
        assert steps.runs is not None
        store, lengths = self._store, steps.runs["length"]
        sizes = lengths * float(store.ring.bytes_per_slot)
        for number in store.chunked:
            rows = lengths + (number < len(steps.obs))
            references, firsts = (steps.obs + steps.rest)[number], np.cumsum(rows) - rows
            shares = store.pool.bytes_of(references)
            sizes += np.add.reduceat(shares, firsts)
            if number < len(steps.obs):  # a repeated observation goes, unless it shares a chunk
                repeated = (steps.runs["start"] > 0) & store.pool.alone(references[firsts])
                sizes -= shares[firsts] * repeated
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
