"""Where an episodic table's open episodes wait, so that each enters the ring whole."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from replay_client.data.arrays import Array, Rows
from replay_client.data.steps import TRUNCATED, Steps
from replay_server.core.episodes import LINK_BYTES, Name, names_of
from replay_server.core.store import Store

_PIECE_BYTES = 1100  # its Python objects, which dwarf a piece of one small step
_SMALL_PIECE_BYTES = 16_384  # the next piece is joined to one that holds less


@dataclass
class _Episode:
    pieces: list[Steps] = field(default_factory=list)  # one run each
    length: int = 0
    bytes: float = 0  # once stored, chunks included


class Unfinished:
    """A piece has its fields side by side in two arrays, or each field would cost it an object."""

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
        waiting = self._waiting_bytes + self._pieces * _PIECE_BYTES
        runs = zip(
            names_of(steps.runs), steps.runs.tolist(), self._bytes_by_run(steps), strict=True
        )
        for name, (_, _, start, length, ending), added in runs:
            episode = self.open[name] if start and name in self.open else _Episode()
            if start != episode.length:
                continue
            added += _PIECE_BYTES * (not ending and not start)
            # Open episodes evict nothing, so together they must fit by themselves.
            size = added + (episode.bytes if ending else waiting)
            if start + length > self._store.ring.slots or size > max_bytes:
                refused[name] = start + length
            waiting += -episode.bytes if ending or name in refused else added
        return refused

    def add(self, steps: Steps, refused: Collection[Name]) -> Steps | None:
        """Returns the episodes that these steps finish, each as one run."""
        assert steps.runs is not None
        finished, unwanted = [], []
        runs = zip(
            names_of(steps.runs), steps.runs.tolist(), self._bytes_by_run(steps), strict=True
        )
        for piece, (name, (_, _, start, length, ending), added) in zip(
            _each_run(steps), runs, strict=True
        ):
            if name in self.open and self.open[name].length != start:
                finished.append(self._take(name, TRUNCATED))
            if start and name not in self.open:
                self.dropped += length
                unwanted.append(piece)
                continue
            episode = self.open.setdefault(name, _Episode())
            self._extend(episode, piece)
            episode.length += length
            episode.bytes += added
            self.steps += length
            self._waiting_bytes += added
            if name in refused:
                unwanted.append(self._take(name, TRUNCATED))
            elif ending:
                finished.append(self._take(name, ending))
        self._release(unwanted)
        return self._by_field(finished)

    def cut(self, names: list[Name]) -> Steps | None:
        return self._by_field([self._take(name, TRUNCATED) for name in names if name in self.open])

    def waiting(self) -> Steps | None:
        """What `add` would take to bring back all that waits here."""
        return self._by_field([piece for episode in self.open.values() for piece in episode.pieces])

    def _by_field(self, pieces: list[Steps]) -> Steps | None:
        if not pieces:
            return None
        whole, columns = Steps.concatenate(pieces), self._store.columns
        obs = _apart(whole.obs[0], columns[: self._store.schema.obs_fields])
        return Steps(whole.count, obs, _apart(whole.rest[0], columns[len(obs) :]), whole.runs)

    def _release(self, pieces: list[Steps]) -> None:
        if self._store.chunked and (steps := self._by_field(pieces)):
            self._store.release(steps)

    def _extend(self, episode: _Episode, piece: Steps) -> None:
        pieces = episode.pieces
        if pieces and pieces[-1].obs[0].nbytes + pieces[-1].rest[0].nbytes < _SMALL_PIECE_BYTES:
            pieces[-1] = self._joined([pieces[-1], piece], 0)
        else:
            pieces.append(piece)
            self._pieces += 1

    def _take(self, name: Name, ending: int) -> Steps:
        episode = self.open.pop(name)
        self.steps -= episode.length
        self._pieces -= len(episode.pieces)
        self._waiting_bytes -= episode.bytes
        return self._joined(episode.pieces, ending)

    def _joined(self, pieces: list[Steps], ending: int) -> Steps:
        *earlier, last = pieces
        # Each piece ends with the observation that the next begins with.
        obs = np.concatenate([*(piece.obs[0][:-1] for piece in earlier), last.obs[0]])
        rest = np.concatenate([piece.rest[0] for piece in pieces])
        self._release([Steps(0, [piece.obs[0][-1:]], [rest[:0]]) for piece in earlier])
        run = pieces[0].runs
        assert run is not None
        run["length"], run["ending"] = len(rest), ending
        return Steps(len(rest), [obs], [rest], run)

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
    all_obs = _side_by_side(steps.obs, steps.count + len(steps.runs))
    all_rest, first = _side_by_side(steps.rest, steps.count), 0
    for number, length in enumerate(steps.runs["length"].tolist()):
        obs = all_obs[first + number : first + number + length + 1].copy()
        rest = all_rest[first : first + length].copy()
        yield Steps(length, [obs], [rest], steps.runs[number : number + 1].copy())
        first += length


def _side_by_side(columns: list[Array], height: int) -> Rows:
    rows = [each[:, None].view(np.uint8) if each.ndim == 1 else each for each in columns]
    return np.concatenate([np.empty((height, 0), np.uint8), *rows], axis=1)


def _apart(rows: Rows, like: list[Array]) -> list[Array]:
    """The reverse. A column has one axis if it holds references to chunks."""
    edges = itertools.pairwise(itertools.accumulate((each[0].nbytes for each in like), initial=0))
    return [
        rows[:, left:right].view(each.dtype)[:, 0] if each.ndim == 1 else rows[:, left:right]
        for each, (left, right) in zip(like, edges, strict=True)
    ]
