"""One shard's table, as a list that takes a step at a time."""

from dataclasses import dataclass

from replay_client import Episodes
from tests.server.core.twin import TRUNCATED, Episode, can_draw


@dataclass
class Row:
    episode: Episode
    number: int
    priority: float


class TwinTable:
    def __init__(self, spec):
        self.spec = spec
        self.rows = []  # all that ever entered; a row's index is its position
        self.evicted = self.dropped = 0
        self.highest = 1.0
        self.open = {}

    @property
    def held(self):
        return range(self.evicted, len(self.rows))

    def add_step(self, name, base, number, ending, priority):
        if name in self.open and self.open[name].length != number:
            self.cut(name)
        if self.spec.kind == "episodic" and number and name not in self.open:
            self.dropped += 1
            return
        episode = self.open.setdefault(name, Episode(base, first=number))
        episode.length = number + 1
        if self.spec.kind != "episodic":
            self.highest = max(self.highest, priority or 0)
            self._enter([Row(episode, number, self.highest if priority is None else priority)])
        if ending:
            self.cut(name, ending)

    def cut(self, name, ending=TRUNCATED):
        if episode := self.open.pop(name, None):
            episode.ending = ending
            if self.spec.kind == "episodic":
                self._enter([Row(episode, number, 1) for number in range(episode.length)])

    def evict_to(self, position):
        while self.held and (self.evicted < position or self._is_broken(self.rows[self.evicted])):
            self.rows[self.evicted].episode.first += 1
            self.evicted += 1

    def update(self, position, priority):
        """Whether the step is held."""
        if position in self.held:
            self.rows[position].priority = priority
            self.highest = max(self.highest, priority)
        return position in self.held

    def write_back(self, position, parts, new_id):
        if position in self.held:
            row = self.rows[position]
            row.episode.written |= {(part, row.number): new_id for part in parts}

    def among(self, newest):
        return self.held[-newest:] if newest else self.held

    def stream_starts(self, view, newest):
        """The episodes that a window may go on with."""
        firsts = [row.episode for p in self.among(newest) if (row := self.rows[p]).number == 0]
        fit = [each for each in firsts if each.ending or each.length >= view.length]
        return self.stream_starts(view, 0) if newest and not fit else fit

    def masses(self, view, newest=0):
        """By position, of the steps that the view can draw."""
        spec = self.spec
        weighted = spec.kind == "prioritized" and not isinstance(view, Episodes)
        return {
            position: (row.priority + spec.epsilon) ** spec.alpha if weighted else 1
            for position in self.among(newest)
            if can_draw(view, (row := self.rows[position]).episode, row.number)
        }

    def _enter(self, rows):
        self.rows += rows
        self.evict_to(len(self.rows) - self.spec.capacity)

    def _is_broken(self, oldest):
        return self.spec.kind == "episodic" and oldest.number > 0
